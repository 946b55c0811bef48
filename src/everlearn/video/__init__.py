"""Clips and live cameras. Decoding them needs PyAV, from the `video` extra.

A watch is a pipeline of plain values, which `watching.py` runs:

    sources.py  ->  Frame  ->  FrameClassifier  ->  Prediction  ->  Debouncer  ->  Event

`classifying.py` has the classifier, which asks `motion.py` whether the scene has changed.
`saving.py` keeps the frames of unsure predictions, and `mqtt.py` publishes events. `clips.py` is
apart from all that: it picks the frames of a clip that is taught.
"""
