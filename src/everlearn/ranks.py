"""This process's place among those that `torchrun` started. The first leads: it alone writes."""

import os


def world_size() -> int:
    # Schedulers set WORLD_SIZE too, for processes that never mean to work together.
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def rank() -> int:
    return int(os.environ["RANK"]) if world_size() > 1 else 0


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"]) if world_size() > 1 else 0


def leads() -> bool:
    return rank() == 0
