"""Measuring the memory that a call takes."""

import tracemalloc


def traced_peak_bytes(work):
    """The most that Python's objects and NumPy's arrays took during `work`.

    The lesser of two runs counts. Now and then Python rebuilds its table of interned strings, which
    takes megabytes, and the moment depends on everything that the process has done before.
    """
    peaks = []
    for _ in range(2):
        tracemalloc.start()
        try:
            work()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)
