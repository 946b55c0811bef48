"""Random draws that depend on what they are for, never on what was drawn before.

So micro-batches, threads and a process started afresh all give the same run.
"""

import zlib
from dataclasses import dataclass

import numpy as np

LARGEST_SEED = 2**32 - 1


@dataclass(frozen=True)
class Key:
    """The source of one task's random draws."""

    seed: int
    task: int

    def rng(self, purpose: str, epoch: int = 0, image: int = 0) -> np.random.Generator:
        """A generator that is the same whenever these arguments are, and otherwise independent."""
        spawn_key = (zlib.crc32(purpose.encode()), self.task, epoch, image)
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=spawn_key))
