"""Clips and live cameras. Decoding them needs PyAV, from the `video` extra."""
