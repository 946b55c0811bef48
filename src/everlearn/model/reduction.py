"""Keeping a model's size bounded. Parts lose rows first, and only old ones lose their means."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from everlearn.model.parts import CROP, FEW_PHOTOS, KINDS, Part, pooled
from everlearn.model.places import needless

# A model keeps this many rows, and one more for every two images past so many, up to the most.
USUAL_ROWS, USUAL_IMAGES, MOST_ROWS = 8192, 20_000, 32768
FEWEST_ROWS = 2
# Where most classes have places too, it keeps only so many for each class, or else so many in all.
CLASS_ROWS, SCENE_ROWS = 128, 2048
# This many parts stay apart, beyond one for each class. Past that, the oldest are pooled until
# the second number is left, so that their rows are not mixed again in every task.
MOST_APART, LEFT_APART = 2000, 1500

PoolOf = Callable[[Part], Hashable | None]
"""Parts are pooled only with those for which it gives the same, and never if it gives None."""


def rows_allowed(images: int) -> int:
    """In a model of so many images."""
    return min(USUAL_ROWS + max(images - USUAL_IMAGES, 0) // 2, MOST_ROWS)


def row_cap(sizes: Sequence[int], allowed: int) -> int:
    """The most rows that any one of these runs of rows may keep, if so many are allowed in all."""
    rising = np.sort(sizes)
    if rising.sum() <= allowed:
        return allowed
    # If the runs from some place on are cut, they share what those before it leave.
    shares = (allowed - (rising.cumsum() - rising)) // np.arange(len(rising), 0, -1)
    return max(int(shares[np.argmax(shares < rising)]), FEWEST_ROWS)


def reduced(parts: Sequence[Part], pool_of: PoolOf, class_of: PoolOf) -> list[Part]:
    """The parts, which come oldest first, within the limits.

    `class_of` gives None for a part that was taken back.
    """
    allowed = rows_allowed(sum(part.images for part in parts))
    places = {part: part.places for part in parts if part.places}
    classes = list(map(class_of, places))
    if (scenes := len(set(classes) - {None})) > 1 and 2 * scenes >= len(set(map(class_of, parts))):
        allowed = min(allowed, max(CLASS_ROWS * scenes, SCENE_ROWS))
    gone = needless(list(places.values()), classes)
    losing = {part for at, part in enumerate(places) if at in gone}

    # Those that keep their places stay apart, as a pool has none.
    parts = _with_fewer_means(
        parts, lambda at: pool_of(at) if at in losing or not at.places else None
    )
    return [
        replace(after, places=None) if before in losing else after
        for before, after in zip(parts, _with_fewer_rows(parts, pool_of, allowed), strict=True)
    ]


def _with_fewer_means(parts: Sequence[Part], pool_of: PoolOf) -> Sequence[Part]:
    if len(parts) <= MOST_APART:
        return parts
    names = list(map(pool_of, parts))
    apart = sum(count - 1 for name, count in Counter(names).items() if name is not None)
    if apart <= MOST_APART:
        return parts
    pools = defaultdict[Hashable, list[Part]](list)
    for part, name in zip(parts, names, strict=True):
        if name is None or apart <= LEFT_APART:
            pools[part].append(part)
        else:
            apart -= name in pools
            pools[name].append(part)
    return list(map(_pooled, pools.values()))


def _pooled(parts: Sequence[Part]) -> Part:
    if len(parts) == 1:
        return parts[0]
    heads = set.intersection(*(set(part.summaries) for part in parts))
    rng = np.random.default_rng(int(parts[-1].cells[0][0], 16))  # the same on every device
    return Part(
        cells=[cell for part in parts for cell in part.cells],
        images=sum(part.images for part in parts),
        hashes=np.concatenate([part.hashes for part in parts]),
        summaries={
            head: pooled([part.summaries[head] for part in parts], USUAL_ROWS, rng)
            for head in sorted(heads)
        },
        traces=[cell for part in parts for cell in part.traces],
    )


def _with_fewer_rows(parts: Sequence[Part], pool_of: PoolOf, allowed: int) -> list[Part]:
    summaries = [dict(part.summaries) for part in parts]
    for head in {head for each in summaries for head in each}:
        own = [(part, each) for part, each in zip(parts, summaries, strict=True) if head in each]
        if sum(len(each[head].rows) for _, each in own) <= min(allowed, USUAL_ROWS):
            continue
        sizes = np.array([np.bincount(each[head].kinds, minlength=len(KINDS)) for _, each in own])
        # The first to go are the rows of crops that no longer count.
        pools = [pool_of(part) or part for part, _ in own]
        photos = defaultdict[Hashable, float](float)
        for pool, (_, each) in zip(pools, own, strict=True):
            photos[pool] += each[head].photos
        sizes[[photos[pool] >= FEW_PHOTOS for pool in pools], CROP] = 0
        caps = np.minimum(sizes, row_cap(sizes.ravel().tolist(), allowed))
        for (_, each), own_caps in zip(own, caps.tolist(), strict=True):
            if len(each[head].rows) > sum(own_caps):
                each[head] = each[head].with_fewer_rows(own_caps)
    return [replace(part, summaries=each) for part, each in zip(parts, summaries, strict=True)]
