"""The statistics head, in NumPy."""
