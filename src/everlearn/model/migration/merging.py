"""Adding up the inherited statistics of several models, so that each task counts once.

Each state's statistics are sums over a known set of tasks, so this is a linear problem: for two
models with a common past, the answer is A + B - past. That past is the *base*.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.errors import EverlearnError
from everlearn.model.arrays import from_upper_triangle, upper_triangle
from everlearn.model.assignment import Assignment, Fate
from everlearn.model.history import Cell
from everlearn.model.migration.inherited import (
    BINS,
    NO_COSINE,
    Inherited,
    InheritedHead,
    InheritedRecord,
    mean_alone,
)
from everlearn.model.parts import Part
from everlearn.names import listed

TOLERANCE = 1e-6
# A variance less far below zero than this share of the mean one is rounding.
ROUNDING = 1e-3

Doubles = NDArray[np.float64]
Row = tuple[int, int]
"""The place of a state, and that of a part in it."""


class State(NamedTuple):
    """Inherited statistics that are read only if they are needed."""

    name: str
    record: InheritedRecord
    read: Callable[[], Inherited]


def merged_inheritance(
    models: Sequence[State], earlier: Sequence[State], assignment: Assignment, heads: Sequence[str]
) -> Inherited:
    """`earlier` states add nothing of their own, and only help to tell the models apart."""
    models = sorted(_distinct(models), key=lambda state: -len(state.record.tasks))
    if len(models) == 1 and all(
        len(set(map(assignment.fate_of, part.cells))) == 1 for part in models[0].record.parts
    ):
        return models[0].read()
    states = _distinct([*models, *(at for at in earlier if set(heads) <= set(at.record.heads))])
    tasks = list(dict.fromkeys(task for state in models for task in state.record.tasks))
    weights = combination([state.record.tasks for state in states], dict.fromkeys(tasks, 1))
    if weights is None:  # a scatter was emptied when its model's last class was forgotten
        tasks = [at for at in tasks if any(map(assignment.stands, assignment.tasks[at].cells))]
        weights = combination([state.record.tasks for state in states], dict.fromkeys(tasks, 1))
    if weights is None:
        raise _unknown_past(models)

    pools = _pools(states, len(models), weights, assignment)
    pool_of = defaultdict[int, list[tuple[int, int, float]]](list)
    for pool, (_, rows) in enumerate(pools):
        for (place, row), weight in rows.items():
            pool_of[place].append((row, pool, weight))
    sums = {head: _HeadSums(len(pools)) for head in heads}
    hashes = [defaultdict[tuple[int, ...], float](float) for _ in pools]
    for place, (state, weight) in enumerate(zip(states, weights, strict=True)):
        if not (weight or pool_of[place] or place < len(models)):
            continue
        own = state.read()
        for head, each in sums.items():
            each.add(own, head, weight, pool_of[place], is_model=place < len(models))
        for row, pool, share in pool_of[place]:
            for pair in own.parts[row].hashes.tolist():
                hashes[pool][tuple(pair)] += share

    parts = [
        Part(
            cells,
            sum(map(assignment.images_in, cells)),
            np.array([at for at, times in hashes[pool].items() if times > 0.5], np.int64).reshape(
                -1, 2
            ),
            {head: mean_alone(*each.mean_of(pool)) for head, each in sums.items()},
        )
        for pool, (cells, _) in enumerate(pools)
    ]
    lead = float(weights @ [state.record.lead for state in states])
    return Inherited(tasks, parts, {head: each.head() for head, each in sums.items()}, lead)


def combination(
    sets: Sequence[Iterable[Hashable]], target: Mapping[Hashable, float]
) -> Doubles | None:
    """The weights with which as few of the first sets as possible add up to the target."""
    members = [list(each) for each in sets]
    places = {at: place for place, at in enumerate({*target, *(at for of in members for at in of)})}
    wanted = np.zeros(len(places))
    wanted[[places[at] for at in target]] = list(target.values())
    missing = wanted.copy()
    basis = np.zeros((0, len(places)))
    chosen = {}
    for number, own in enumerate(members):
        if np.linalg.norm(missing) < TOLERANCE:
            break
        vector = np.bincount([places[at] for at in own], minlength=len(places))
        new = vector - (basis @ vector) @ basis
        if (length := np.linalg.norm(new)) > TOLERANCE:
            basis = np.vstack([basis, new / length])
            chosen[number] = vector
            missing -= (basis[-1] @ missing) * basis[-1]
    if np.linalg.norm(missing) >= TOLERANCE:
        return None
    weights = np.zeros(len(sets))
    if chosen:
        within = basis @ np.column_stack(list(chosen.values()))
        weights[list(chosen)] = np.linalg.solve(within, basis @ wanted).round(7)
    return weights


def _distinct(states: Iterable[State]) -> list[State]:
    def content(state: State) -> Hashable:
        cells = (frozenset(part.cells) for part in state.record.parts)
        return frozenset(state.record.tasks), frozenset(cells)

    found: dict[Hashable, State] = {}
    for state in states:
        found.setdefault(content(state), state)
    return list(found.values())


def _pools(
    states: Sequence[State], models: int, weights: Doubles, assignment: Assignment
) -> list[tuple[list[Cell], dict[Row, float]]]:
    """For each class, its cells and the weights of the states' parts that add up to those."""
    cells_of = {
        (place, row): part.cells
        for place, state in enumerate(states)
        for row, part in enumerate(state.record.parts)
    }
    wanted = defaultdict[Fate, dict[Cell, None]](dict)
    holders = defaultdict[Fate, dict[Row, None]](dict)
    for row, cells in cells_of.items():
        for cell in cells:
            holders[fate := assignment.fate_of(cell)][row] = None
            if row[0] < models and cell not in assignment.erased:
                wanted[fate][cell] = None

    pools = []
    for fate, own in wanted.items():
        # To leave out a part's other cells, it may take the parts that hold only those.
        fates = {assignment.fate_of(cell) for row in holders[fate] for cell in cells_of[row]}
        rows = sorted({row for each in fates for row in holders[each]})
        # The scatter is exact if each part has its state's weight, so only the rest is solved for.
        shares = {row: weights[row[0]] if len(fates) == 1 else 0.0 for row in rows}
        missing = defaultdict[Hashable, float](float, dict.fromkeys(own, 1))
        for row, share in shares.items():
            for cell in cells_of[row] if share else ():
                missing[cell] -= share
        changes = combination([cells_of[row] for row in rows], missing)
        if changes is not None:
            shares = {row: shares[row] + change for row, change in zip(rows, changes, strict=True)}
            pools.append((list(own), {row: share for row, share in shares.items() if share}))
        elif whole := [row for row in rows if own.keys() >= set(cells_of[row])]:
            largest = max(whole, key=lambda row: len(cells_of[row]))
            pools.append((cells_of[largest], {largest: 1}))
    return pools


class _HeadSums:
    """Moments around the origin, which simply add up. They take float64 to lose nothing by it."""

    def __init__(self, pools: int) -> None:
        self._counts = np.zeros(pools)
        self._distances = np.zeros((pools, BINS))
        self._sums: Doubles = np.zeros(())
        self._products: Doubles = np.zeros(())
        self._images = 0.0
        self._models: list[InheritedHead] = []

    def add(
        self,
        state: Inherited,
        name: str,
        weight: float,
        rows: Sequence[tuple[int, int, float]],
        *,
        is_model: bool,
    ) -> None:
        """`rows` has a part's place, its pool and its weight."""
        head = state.heads[name]
        scatter = from_upper_triangle(head.scatter, symmetric=True)
        if not self._products.ndim:
            self._products = np.zeros(scatter.shape)
            self._sums = np.zeros((len(self._counts), len(scatter)))
        scatter *= weight
        self._products += scatter
        self._images += weight * float(head.images)
        if is_model:
            self._models.append(head._replace(scatter=np.zeros(0, np.float32)))
        if not rows:
            return
        places, pools, shares = map(np.array, zip(*rows, strict=True))
        summaries = [state.parts[place].summaries[name] for place in places]
        counts = shares * [each.photos for each in summaries]
        means = np.array([each.mean for each in summaries], np.float64)
        np.add.at(self._counts, pools, counts)
        np.add.at(self._distances, pools, shares[:, None] * head.distances[places])
        np.add.at(self._sums, pools, counts[:, None] * means)
        self._products += (counts[:, None] * means).T @ means

    def mean_of(self, pool: int) -> tuple[float, NDArray[np.float32]]:
        return float(self._counts[pool]), (self._sums[pool] / self._counts[pool]).astype(np.float32)

    def head(self) -> InheritedHead:
        self._products -= (self._sums / self._counts[:, None]).T @ self._sums
        images = np.array([each.images for each in self._models]) + 1e-9
        cosines = np.array([each.least_cosine for each in self._models])
        has_cosine = (cosines != NO_COSINE) & (self._distances.sum() < 20)
        cosine = np.average(cosines, weights=images * has_cosine) if has_cosine.any() else NO_COSINE
        losses = np.average([each.losses for each in self._models], axis=0, weights=images)
        distances = np.where(self._distances < 1e-4, 0, self._distances)
        others = (np.asarray(at, np.float32) for at in (self._images, distances, losses, cosine))
        scatter = _without_negative_variance(self._products.astype(np.float32))
        return InheritedHead(upper_triangle(scatter), *others)


def _without_negative_variance(scatter: NDArray[np.float32]) -> NDArray[np.float32]:
    """The nearest matrix that is a scatter.

    Models that forgot a class with different images left different spreads of it behind, so a
    difference of theirs can be negative in a few directions. Those means are gone, so it cannot be
    made exact.
    """
    variances, directions = np.linalg.eigh(scatter)
    below = variances < -ROUNDING * variances.mean()
    return scatter - (directions[:, below] * variances[below]) @ directions[:, below].T


def _unknown_past(models: Sequence[State]) -> EverlearnError:
    holders = Counter(task for state in models for task in state.record.tasks)
    shared = {task for task, count in holders.items() if count > 1}
    names = [state.name for state in models if shared.intersection(state.record.tasks)]
    return EverlearnError(
        f"{listed(names)} share {len(shared)} task(s) from version 0.2.0 or earlier. Those cannot "
        "be told apart from what each learned next, and would count twice. Give --base "
        "with a copy of the model from when they parted, or a folder of earlier copies."
    )
