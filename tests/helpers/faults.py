"""Making a call fail, and measuring what one takes."""

import tracemalloc


def failing(error):
    def fail(*given, **named):
        raise error

    return fail


def traced_peak_bytes(work):
    """Of Python's objects and NumPy's arrays.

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


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")
