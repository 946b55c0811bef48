"""Timing several contenders in turns.

A shared machine's speed drifts, so the figure to trust is the median of each round's ratio.
"""

import os
import subprocess
import sys
import time

import numpy as np


def race(title, works, rounds):
    """Time each function of `works`, by its name. The ratios are to the first."""

    def seconds(work):
        time.sleep(0.02)  # until the last one's threads have stopped spinning
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    for work in works.values():  # once untimed, as it may build a graph
        work()
    times = np.array([list(map(seconds, works.values())) for _ in range(rounds)])
    print(title)
    for name, own in zip(works, times.T, strict=True):
        low, median, high = np.quantile(times[:, 0] / own, [0.25, 0.5, 0.75])
        print(f"  {name:28}{np.median(own):8.4f} s{median:7.2f}x  ({low:.2f} to {high:.2f})")


def environment_of(source):
    """The variables that make Python import everlearn from that `src` folder, if one is given."""
    return os.environ | ({"PYTHONPATH": str(source)} if source else {})


def python(source, *words):
    """Run Python with that version of everlearn, and return what it prints."""
    words = [sys.executable, *map(str, words)]
    done = subprocess.run(words, env=environment_of(source), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout
