"""From the places [G, D] of a class's frames to the few looks that its part keeps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.model.arrays import Floats, Int8Rows
from everlearn.model.places import LOOKS_A_PART, Places
from everlearn.stats.moments import Integers

# The `alignment` of a fixed camera's frames was over 0.65, even from day to night. That of photos
# taken by hand, or by two cameras, was 0.1 to 0.5. Smaller sizes and backbones give less for both.
SAME_SCENE = 0.5
# Looks are joined up to this `light_between` them. From day to night it was 0.2 to 0.4.
SAME_LIGHT = 0.12
ROWS = 64
# The share of a place's covariance that is taken to be the same in all directions.
SHRINKAGE = 0.1
TINY = 1e-12


class Looks(NamedTuple):
    means: Floats
    """[looks, G, D]"""
    frames: Integers
    """[looks]"""
    members: Integers
    """The look that each of the given frames went into."""


def alignment(frame: Floats, others: Floats) -> Floats:
    """For each of the others, the share of this frame's places that are most like the same place.

    Light changes what a place looks like, but seldom makes it more like another place.
    """
    own, theirs = (at - at.mean(axis=-2, keepdims=True) for at in (frame, others))
    likeness = theirs @ own.T / (squares_of(theirs)[..., None] + TINY) ** 0.5
    return np.asarray((likeness.argmax(axis=1) == np.arange(len(own))).mean(axis=1))


def is_one_scene(looks: Floats, others: Floats) -> bool:
    """Whether any of these is from the same fixed camera as any of those."""
    return any(alignment(look, others).max() > SAME_SCENE for look in looks)


def steady_frames(frames: Floats) -> NDArray[np.bool_]:
    """Which of these are from a fixed camera. None is, unless a third of their pairs align.

    So half of them may be in quite another light, and a stray photo among them is left out.
    """
    aligned = np.zeros((len(frames), len(frames)), bool)
    for at in range(1, len(frames)):
        aligned[at, :at] = aligned[:at, at] = alignment(frames[at], frames[:at]) > SAME_SCENE
    return np.asarray(aligned.any(axis=1) & (3 * aligned.sum() >= aligned.size - len(frames)))


def light_between(looks: Floats, others: Floats) -> Floats:
    """[looks, others]: how far apart they are in their most alike quarter, where nothing has moved.

    It is a share of how much the places within a frame differ, so that it suits any backbone.
    """
    own, theirs = (squares_of(at).T for at in (looks, others))
    products = looks.transpose(1, 0, 2) @ others.transpose(1, 2, 0)
    apart = np.quantile(own[:, :, None] + theirs[:, None] - 2 * products, 0.25, axis=0)
    spreads = own.mean(axis=0) - squares_of(looks.mean(axis=1))
    other_spreads = theirs.mean(axis=0) - squares_of(others.mean(axis=1))
    return np.asarray(apart / np.maximum(spreads[:, None] + other_spreads, 1e-6))


def looks_of(given: Floats, frames: Sequence[int] | Integers, *, usual: int, most: int) -> Looks:
    """Join the most alike of these, which each stand for so many frames, while they share a light.

    A wrongly labelled frame is thereby outweighed, where a look of its own would win its like. Past
    the `usual` number, those of one scene are joined in any light, and past the `most` any at all.
    """
    means, counts, members = given.copy(), np.array(frames), np.arange(len(given))
    apart = light_between(means, means)
    np.fill_diagonal(apart, np.inf)
    for left in range(len(given), 1, -1):
        kept, gone = np.unravel_index(apart.argmin(), apart.shape)
        may_stay = apart[kept, gone] > SAME_LIGHT and left <= most
        if may_stay and (left <= usual or not is_one_scene(means[[kept]], means[[gone]])):
            break
        counts[kept] += counts[gone]
        means[kept] += float(counts[gone] / counts[kept]) * (means[gone] - means[kept])
        counts[gone], members[members == gone] = 0, kept
        apart[kept] = apart[:, kept] = light_between(means[[kept]], means)[0]
        apart[counts == 0] = apart[:, counts == 0] = apart[kept, kept] = np.inf
    return Looks(means[counts > 0], counts[counts > 0], np.unique(members, return_inverse=True)[1])


def summarised(frames: Floats, relit: Floats, originals: Integers) -> tuple[Places, Integers]:
    """What a part keeps of these frames, and the look of each.

    `relit` are some of them in other lights, and `originals` says which.
    """
    looks = looks_of(frames, [1] * len(frames), usual=LOOKS_A_PART, most=LOOKS_A_PART)
    as_taught = frames - looks.means[looks.members]
    in_other_light = relit - looks.means[looks.members[originals]]
    # A look's own frames lie nearer to it than the next one will.
    freedom = max(len(frames) - len(looks.means), 1)
    next_frame = as_taught * ((1 + len(looks.means) / len(frames)) / freedom) ** 0.5
    # The two count alike, however many frames there are of each.
    shifts = np.concatenate([next_frame, in_other_light / len(relit) ** 0.5]) / 2**0.5
    flat = shifts.reshape(-1, frames.shape[2])
    covariance = flat.T @ flat / frames.shape[1]
    sizes, directions = leading_directions(covariance, ROWS)

    excused = nuisance_of(sizes, directions, float(covariance.trace()))
    left = (squares_of(shifts) - squares_of(shifts @ excused)).sum(axis=0)
    variances = [
        squares_of(as_taught).sum(axis=0) / freedom,
        left * (covariance.trace() / (left.mean() + TINY)),
    ]
    rows = Int8Rows.of((directions * sizes**0.5).T)
    places = Places(looks.frames.tolist(), Int8Rows.of(looks.means), rows, np.stack(variances))
    return places, looks.members


def leading_directions(covariance: Floats, most: int) -> tuple[Floats, Floats]:
    """The largest variances [R], and their directions [D, R]. At least half are left out."""
    count = min(most, len(covariance) // 2)
    sizes, directions = np.linalg.eigh(np.nan_to_num(covariance))
    return sizes[-count:].clip(0), directions[:, -count:]


def nuisance_of(sizes: Floats, directions: Floats, total: float) -> Floats:
    """The U [D, R] for which |x|² - |x·U|² is x's squared length once it is whitened.

    The variance that the leading directions leave of the `total` is taken to be round.
    """
    width = len(directions)
    rest = max(total - float(sizes.sum()), 0) / width
    level = (1 - SHRINKAGE) * rest + SHRINKAGE * total / width
    extra = (1 - SHRINKAGE) * sizes
    return np.asarray(directions * np.sqrt(extra / (extra + level + TINY)))


def squares_of(rows: Floats) -> Floats:
    return np.asarray(np.einsum("...d,...d->...", rows, rows))
