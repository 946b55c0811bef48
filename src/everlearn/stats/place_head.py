"""The head for a fixed camera, which compares a frame with each class's looks, place by place.

It has K of the model's classes, and M looks for each. Two classes are told apart at the few places
where they differ, and a frame is unknown if any one place is far from what was taught there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.model.arrays import Floats
from everlearn.model.places import MOST_CLASSES, MOST_LOOKS, Places
from everlearn.stats.looks import (
    TINY,
    is_one_scene,
    leading_directions,
    light_between,
    looks_of,
    nuisance_of,
    squares_of,
)

LOOKS_A_CLASS = 4
DIRECTIONS = 96
# A place is nearly the same in two classes if it differs by this share of the most that any does.
SLIGHT_SHARE = 1 / 3
# Classes are compared in a light only if another has a look within this `light_between`, or within
# this multiple of the nearest that any is.
COMMON_LIGHT, COMMON_MULTIPLE = 0.18, 1.5
# The share of a place's variance that is the frame's mean, as a few frames miss most that can move.
EVEN_SHARE = 0.3
# Light moves all places. So one counts only by how far it is past this multiple of the median.
PAST_MEDIAN = 1.5
# A frame that is just as its class was taught leads any other class by this many logits.
FULL_LEAD = 6
# A part is suspect if its places lead for another class by this share of that.
CLEAR_LEAD = 0.3
# A place is unknown at this multiple of its variance. Raising it loses fewer frames in odd light,
# or with another car than the taught one, and notices fewer things of a new kind.
PLACE_LIMIT = 12
# A frame is of another scene if even its typical place is at this multiple. Shadows reach 4.
SCENE_LIMIT = 7
# Two classes are different things from this cosine distance between their class tokens. A gate's
# states were 0.1 apart or less, and an empty lane and one with a car 0.4 or more.
OTHER_THING = 0.25
# Choices are made by raising ratios to this power, since an export has no branches.
CHOOSING_POWER = 16

Array = Any
"""NumPy's, torch's or a value in an ONNX graph. The heads use only what the three share."""


class PlaceDistances(NamedTuple):
    """From each place of a frame to that of a class's look, where 1 is usual. Each is [B, K, G]."""

    nearest: Array
    compared: Array
    """To the nearest of the looks that classes are compared by."""


@dataclass(frozen=True)
class PlaceHead:
    """It never changes. A model file names its cached arrays by these fields."""

    classes: Floats
    """[K, C], with a 1 for each class's number."""
    looks: NDArray[np.float16]
    """[K, M, G, D]. A class that has fewer repeats them."""
    compared: Floats
    """[K, M], 1 for a look in a light that another class has too. If only the shut gate was ever
    seen by night, its night would otherwise win every night, open or shut."""
    nuisance: Floats
    """[D, R], as `nuisance_of` gives it."""
    precisions: Floats
    """[G]. They make a place's usual distance 1."""
    usual_change: Floats
    """[K], what `light_change` would be in the light that a class was taught in."""
    weights: Floats
    """[K, K, G], how much each place counts between two classes."""
    trust: Floats
    """[K, K], from 0 to 1. It is low where a thing is large or moves, and the frame must decide."""

    @cached_property
    def labels(self) -> list[int]:
        return list(map(int, self.classes.argmax(axis=1)))

    def distances(self, places: Array) -> PlaceDistances:
        """From places [B, G, D]."""
        pulls, look_squares = self._terms
        by_place = places.transpose(1, 0, 2)
        squares = _summed(by_place * by_place) - _summed((by_place @ self.nuisance) ** 2)
        distances = abs((by_place @ pulls) * -2 + squares + look_squares)
        by_look = distances.transpose(1, 2, 0).reshape(-1, *self.looks.shape[:3]) * self.precisions

        def nearest(nearness: Array) -> Array:
            shares = (nearness / nearness.max(2, keepdims=True)) ** CHOOSING_POWER
            return (by_look * shares).sum(2, keepdims=False) / shares.sum(2, keepdims=False)

        nearness = (_summed(by_look) + TINY) ** -1
        return PlaceDistances(nearest(nearness), nearest(nearness * self.compared[..., None]))

    def leads(self, distances: PlaceDistances) -> Array:
        """[B, K, K]: how much nearer a frame is to one class than to another, from -1 to 1."""
        costs = distances.compared.transpose(1, 0, 2) @ self.weights.transpose(0, 2, 1)  # [K, B, K]
        return costs.transpose(1, 2, 0) - costs.transpose(1, 0, 2)

    def blended(self, logits: Array, distances: PlaceDistances) -> Array:
        """The whole frame's logits [B, C], with each pair of classes settled as `trust` says."""
        count = len(self.classes)
        own = logits @ self.classes.T
        by_frame = own.reshape(-1, count, 1) - own.reshape(-1, 1, count)
        leads = self.leads(distances) * (FULL_LEAD * self.trust) + by_frame * (1 - self.trust)
        # A class is as far behind the best as it is in its worst pair.
        settled = own.max(1, keepdims=True) - (leads * -1).max(2, keepdims=False)
        return logits + ((settled - own) * self.in_scene(distances)) @ self.classes

    def in_scene(self, distances: PlaceDistances) -> Array:
        """[B, 1]: 1 for a frame of this scene, and 0 for a photo of anywhere else."""
        nearest = (_typical(distances.nearest) * -1).max(1, keepdims=True) / -SCENE_LIMIT
        bounded = smaller_of(nearest, 4)  # or its power could overflow
        return (bounded**CHOOSING_POWER + 1) ** -1

    def oddness(self, distances: PlaceDistances) -> Array:
        """[B, K]. It is over 1 if some place is unknown."""
        return distances.nearest.max(2, keepdims=False) / PLACE_LIMIT

    def light_change(self, distances: PlaceDistances) -> Array:
        """[B, K], how much the light differs from what was taught. Dusk is 1 or 2."""
        return larger_of(_typical(distances.nearest) - self.usual_change, 0)

    def decides(self, first: int, second: int) -> bool:
        """Whether these two of the model's classes are told apart mostly by their places."""
        return bool(self.classes[:, first] @ self.trust @ self.classes[:, second] > 0.5)

    def deciding(self, distances: PlaceDistances, best: int, second: int) -> Floats | None:
        """For one frame, what each place added to a class's lead, if places decided."""
        if not self.decides(best, second):
            return None
        pair = self.labels.index(best), self.labels.index(second)
        to_best, to_second = distances.compared[0, list(pair)]
        return np.asarray(self.weights[pair] * (to_second - to_best).clip(0))

    def winner_against(self, label: int, places: Floats) -> int | None:
        """The class, if any, that one frame's places [1, G, D] clearly prefer to this one."""
        if label not in self.labels:
            return None
        own, distances = self.labels.index(label), self.distances(places)
        leads = self.leads(distances)[0, :, own] * self.trust[own] * self.in_scene(distances)[0]
        return self.labels[leads.argmax()] if leads.max() > CLEAR_LEAD else None

    def blended_as_taught(self, logits: Floats, labels: NDArray[np.int64]) -> Floats:
        """`blended`, for frames whose places are just as those classes were taught."""
        own = self.classes[:, labels].T
        looks = self.looks[range(len(self.looks)), self.compared.argmax(axis=1)]
        by_look = self.distances(looks.astype(np.float32))
        by_frame = PlaceDistances._make(np.tensordot(own, each, 1) for each in by_look)
        blended = self.blended(logits, by_frame)
        return np.where(own.any(axis=1, keepdims=True), blended, logits)

    @cached_property
    def _terms(self) -> tuple[Floats, Floats]:
        """What the places are multiplied by [G, D, K·M], and the looks' squares [G, 1, K·M]."""
        looks = self.looks.reshape(-1, *self.looks.shape[2:]).astype(np.float32)
        pulls = looks - looks @ self.nuisance @ self.nuisance.T
        squares = np.einsum("lgd,lgd->gl", looks, pulls)[:, None]
        return np.ascontiguousarray(pulls.transpose(1, 2, 0)), squares


class _ClassPlaces(NamedTuple):
    looks: Floats
    """[looks, G, D]"""
    covariance: Floats
    """[D, D], without the directions that its parts did not keep."""
    variances: Floats
    """[2, G], as a part's."""


def fitted_places(parts: Mapping[int, Sequence[Places]], means: Floats) -> PlaceHead | None:
    """From the parts of each class that has any places. None unless they show a fixed camera.

    `means` [C, F] are all classes' mean features, which start with the class token.
    """
    if not parts or (classes := len(means)) > MOST_CLASSES:
        return None
    found = {
        label: _joined(own, max(MOST_LOOKS // len(parts), LOOKS_A_CLASS))
        for label, own in sorted(parts.items())
    }
    sharing = {
        label
        for pair in combinations(found, 2)
        if _share_a_background(found[pair[0]], found[pair[1]])
        for label in pair
    }
    is_alone = classes == 1 and sum(sum(each.frames) for each in parts.get(0, ())) > 1
    labels = sorted(found if is_alone else sharing)
    if not labels:
        return None
    own = [found[label] for label in labels]

    variances = np.mean([each.variances[1] for each in own], axis=0) + TINY
    total = float(variances.mean())
    covariance = sum(each.covariance for each in own) / len(own)
    sizes, directions = leading_directions(np.asarray(covariance), DIRECTIONS)
    nuisance = nuisance_of(sizes, directions, total)
    rest = max(total - float(sizes.sum()), 0) / len(directions)
    left = 1 - float((sizes + rest) @ squares_of(nuisance.T)) / total  # once whitened
    variances = (1 - EVEN_SHARE) * variances + EVEN_SHARE * total
    precisions = 1 / (left * variances)

    weights = np.zeros((len(own), len(own), len(variances)), np.float32)
    trust = np.zeros((len(own), len(own)), np.float32)
    compared = [_in_common_light(each, own) for each in own]
    rivals = [at._replace(looks=at.looks[some]) for at, some in zip(own, compared, strict=True)]
    for pair in combinations(range(len(own)), 2):
        first, second = (rivals[at] for at in pair)
        weights[pair], trust[pair] = _contest(first, second, nuisance, precisions)
    trust *= _share_of_detail(means[labels, : len(nuisance)])
    most = max(len(each.looks) for each in own)
    return PlaceHead(
        classes=np.eye(classes, dtype=np.float32)[labels],
        looks=np.array([at.looks[np.arange(most) % len(at.looks)] for at in own], np.float16),
        compared=np.array([np.resize(each, most) for each in compared], np.float32),
        nuisance=nuisance,
        precisions=precisions,
        usual_change=_typical(np.stack([each.variances[0] for each in own]) / variances) * 2,
        weights=weights + weights.transpose(1, 0, 2),
        trust=trust + trust.T,
    )


def larger_of(first: Array, second: Array) -> Array:
    return (first + second + abs(first - second)) * 0.5


def smaller_of(first: Array, second: Array) -> Array:
    return (first + second - abs(first - second)) * 0.5


def _share_a_background(first: _ClassPlaces, second: _ClassPlaces) -> bool:
    """Whether two classes are of one scene, and some of it is nearly the same in both.

    A class with a scene of its own may be a burst that was taken by hand. Where classes differ
    evenly, as colours do, what looks like another light is another class and must not be excused.
    """
    squares = squares_of(first.looks[:, None] - second.looks)
    noise = (first.variances[0] + second.variances[0]).mean()
    slight = np.maximum(squares.max(axis=2) * SLIGHT_SHARE, noise)
    has_same = (np.quantile(squares, 0.25, axis=2) <= slight).any()
    return bool(has_same) and is_one_scene(first.looks, second.looks)


def _in_common_light(own: _ClassPlaces, classes: Sequence[_ClassPlaces]) -> NDArray[np.bool_]:
    """Which of a class's looks are in a light that another class was taught in too."""
    others = [each.looks for each in classes if each is not own]
    if len(own.looks) == 1 or not others:
        return np.ones(len(own.looks), bool)
    apart = light_between(own.looks, np.concatenate(others)).min(axis=1)
    return np.asarray(apart <= max(COMMON_LIGHT, COMMON_MULTIPLE * apart.min()))


def _joined(parts: Sequence[Places], most_looks: int) -> _ClassPlaces:
    """As if all the frames had come in one task."""
    given = np.concatenate([part.looks.values for part in parts])
    frames = np.concatenate([part.frames for part in parts])
    looks = looks_of(given, frames, usual=LOOKS_A_CLASS, most=most_looks)
    shares = np.array([sum(part.frames) for part in parts], np.float32) / int(frames.sum())
    roots = np.sqrt(frames / frames.sum(), dtype=np.float32)[:, None, None]
    between = (given - looks.means[looks.members]) * roots

    within = [part.rows.values * share**0.5 for part, share in zip(parts, shares, strict=True)]
    rows = np.concatenate(
        [*within, between.reshape(-1, given.shape[2]) / (2 * given.shape[1]) ** 0.5]
    )
    variances = np.einsum("p,pvg->vg", shares, np.stack([part.variances for part in parts]))
    variances += squares_of(between).sum(axis=0) * np.array([[1], [0.5]], np.float32)
    return _ClassPlaces(looks.means, rows.T @ rows, variances)


def _contest(
    first: _ClassPlaces, second: _ClassPlaces, nuisance: Floats, precisions: Floats
) -> tuple[Floats, float]:
    """The weight of each place between two classes, and the trust in what those say."""
    shifts = first.looks[:, None] - second.looks
    plain = squares_of(shifts)
    whitened = (plain - squares_of(shifts @ nuisance)) * precisions
    # A look is compared with the other class's in the nearest light.
    lights = np.median(whitened, axis=2)
    matched = (lights == lights.min(axis=0)) | (lights == lights.min(axis=1, keepdims=True))
    plain, whitened = plain[matched].mean(axis=0) + TINY, whitened[matched].mean(axis=0) + TINY

    noise = first.variances[0] + second.variances[0]
    weights = np.maximum(whitened - PAST_MEDIAN * np.median(whitened), 1e-6 * whitened)
    weights *= np.maximum(1 - noise / plain, 1e-3)
    weights /= weights.max()
    # What differs all over the frame is light or background, and so is noise too.
    signal, spread = float(weights @ plain), float(weights @ (noise + 2 * np.median(plain)))
    return weights / (weights @ whitened), signal**2 / (signal**2 + spread**2)


def _share_of_detail(class_tokens: Floats) -> Floats:
    """[K, K]: 1 where two classes are one scene but for a detail, and 0 where they are two things.

    A thing that the whole frame shows is known anywhere in it, and by places only where it was.
    """
    directions = class_tokens / (squares_of(class_tokens)[:, None] + TINY) ** 0.5
    return np.asarray(1 / (1 + ((1 - directions @ directions.T) / OTHER_THING) ** 6))


def _typical(distances: Array) -> Array:
    """Over the places, a mean that the few far ones hardly move, as a median would be."""
    return _mean((distances + 1) ** -4) ** -0.25 - 1


def _mean(values: Array) -> Array:
    return values.mean(-1, keepdims=False)


def _summed(values: Array) -> Array:
    return values.sum(-1, keepdims=True)
