"""A box: one process that answers several questions about its cameras.

Each question is a *sensor*, which has a model, a source and a region. `config.py` reads them from a
file, `sensor.py` turns one's frames into events, and `box.py` feeds them all. The commands `watch`
and `serve` both run a box, of one sensor if they have no config.
"""
