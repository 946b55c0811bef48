"""One model from several: the union of their histories, and of their parts.

Each is read twice, first for its card and then for its parts, so only one is in memory at a time.
"""

import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from everlearn.errors import EverlearnError, require
from everlearn.model.arrays import HEAD, Arrays
from everlearn.model.assignment import Assignment, Fate
from everlearn.model.card import Card
from everlearn.model.changes import within_limits
from everlearn.model.compatible import Likeness
from everlearn.model.file_format import read_model
from everlearn.model.history import (
    CalibrateEntry,
    Cell,
    HistoryEntry,
    MergeEntry,
    RegionEntry,
    TaskEntry,
    next_header,
    version_of,
)
from everlearn.model.migration.inherited import Inherited, InheritedRecord
from everlearn.model.migration.merging import State, merged_inheritance
from everlearn.model.model import Model
from everlearn.model.notices import Knowledge, Repeats, announce_merge
from everlearn.model.parts import Part, PartRecord
from everlearn.model.trial import PREFIXES, TRIAL_HEAD, prompts_digest, with_settled_trial
from everlearn.names import new_among, require_no_twins
from everlearn.results import ADVICE

log = logging.getLogger(__name__)


class MergeInput(NamedTuple):
    """A model to merge, by the name that messages give it. It is read only when needed."""

    name: str
    read: Callable[[], Model]

    @classmethod
    def of(cls, path: Path) -> "MergeInput":
        return cls(str(path), partial(read_model, path))

    @classmethod
    def in_memory(cls, name: str, model: Model) -> "MergeInput":
        return cls(name, lambda: model)


def inputs_in(paths: Iterable[Path]) -> list[MergeInput]:
    """These model files, and the model files in these folders."""
    found = (sorted(at.glob("[!.]*.safetensors")) if at.is_dir() else [at] for at in paths)
    return [MergeInput.of(file) for files in found for file in files]


def merge(
    models: Sequence[MergeInput],
    bases: Sequence[MergeInput] = (),
    *,
    replacing: MergeInput | None = None,
) -> Model:
    """`replacing` is a model whose place the result is to take, which must lose nothing by it."""
    require(bool(models), "Name at least one model to merge.")
    union = _Union()
    for source in models:
        union.add_model(source)
    replaced = union.add_replaced(replacing) if replacing else None
    for source in bases:
        union.add_base(source)

    inputs = sorted(union.inputs.values(), key=lambda each: each.version)
    history = sorted(union.entries.values(), key=lambda entry: (entry.clock, entry.version))
    # A merge that has all that the others have keeps its version, as devices that take it do.
    complete = [at for at in inputs if at.is_fresh_merge and len(at.known.entries) == len(history)]
    model = complete[0].read() if complete else _merged(union, inputs, history)

    model = _on_device(model, [replaced] if replaced else inputs, own=replaced)
    preprocessing = replace(model.card.preprocessing, range=union.likeness.range)
    model = replace(model, card=replace(model.card, preprocessing=preprocessing))
    told = [*inputs, replaced] if replaced else inputs
    announce_merge(model, [each.known for each in told], union.repeats)
    return model


def sealed(model: Model) -> Model:
    """Make a merge that was changed afterwards one again, which devices take as it is."""
    card = model.card
    entry = MergeEntry(
        models=[card.version], **next_header(card.history, version_of([card.version]))
    )
    card = replace(card, history=[*card.history, entry], version=entry.version, steps=[])
    return replace(model, card=card, undo=None)


@dataclass(frozen=True, eq=False)
class _Input:
    """What is remembered of a model between its two readings."""

    source: MergeInput
    version: str
    device: Card
    """Its design, with what belongs to its device."""
    known: Knowledge
    first_task: str | None
    is_fresh_merge: bool
    prompts: str | None
    """A digest of those that it has trained."""

    @classmethod
    def of(cls, source: MergeInput, model: Model) -> "_Input":
        card = model.card
        shared = _shared_entries(card)
        return cls(
            source=source,
            version=card.version,
            device=replace(
                card.design(),
                backbone=card.backbone,
                calibration=card.calibration,
                undone=card.undone,
            ),
            known=Knowledge(
                {sys.intern(at.version) for at in shared}, set(map(sys.intern, card.images))
            ),
            first_task=next((at.version for at in shared if isinstance(at, TaskEntry)), None),
            is_fresh_merge=bool(card.history) and isinstance(card.history[-1], MergeEntry),
            prompts=prompts_digest(model.arrays),
        )

    def read(self) -> Model:
        if (model := self.source.read()).card.version != self.version:
            raise EverlearnError(f"{self.source.name} changed during the merge. Run it again.")
        return model


class _Offer(NamedTuple):
    """A part that some model holds."""

    record: PartRecord
    holder: _Input
    place: int

    @property
    def rank(self) -> tuple[int, int, bool, str]:
        """Of two copies, the more reduced one wins, so that every device reaches the same."""
        record = self.record
        return len(record.traces), record.heads[HEAD][2], bool(record.places), self.holder.version


class _Union:
    """The first reading: every entry and every part that the models have, each once."""

    def __init__(self) -> None:
        self.likeness = Likeness()
        self.inputs: dict[str, _Input] = {}
        self.entries: dict[str, HistoryEntry] = {}
        self.offers: dict[tuple[Cell, ...], _Offer] = {}
        self.inherited: list[State] = []
        self.earlier_inherited: list[State] = []
        self.repeats = Repeats()
        """The repeated photos of the input with the longest history, which were told of before."""

    def add_model(self, source: MergeInput) -> None:
        model = source.read()
        self.likeness.require(model.card, source.name)
        own = _Input.of(source, model)
        if all(len(own.known.entries) > len(at.known.entries) for at in self.inputs.values()):
            self.repeats = Repeats.of(model)
        # Copies of one version may still differ in what belongs to their devices.
        self.inputs[f"{own.version} {source.name}"] = own
        for entry in _shared_entries(model.card):
            self.entries[entry.version] = _better(
                entry, self.entries.get(entry.version), source.name
            )
        for place, part in enumerate(model.parts):
            if part.cells[0][0] in own.known.entries:  # and so was not undone
                offer = _Offer(part.record, own, place)
                other = self.offers.get(cells := tuple(part.cells), offer)
                self.offers[cells] = min(offer, other, key=lambda each: each.rank)
        self._add_inherited(MergeInput(source.name, own.read), model, is_model=True)

    def add_replaced(self, source: MergeInput) -> _Input:
        model = source.read()
        lost = [
            entry
            for entry in _shared_entries(model.card)
            if not isinstance(entry, MergeEntry)
            and not _agree(entry, self.entries.get(entry.version))
        ]
        if lost:
            raise EverlearnError(
                f"{source.name} exists, and has {len(lost)} task(s) or other change(s) that these "
                f"models lack, the last of {lost[-1].date}. They would be lost, so it is left as "
                "it is. Merge it too, into a file of another name, or delete it."
            )
        self.likeness.require(model.card, source.name)
        self._add_inherited(source, model, is_model=False)
        return _Input.of(source, model)

    def add_base(self, source: MergeInput) -> None:
        model = source.read()
        self.likeness.require(model.card, source.name)
        self._add_inherited(source, model, is_model=False)

    def _add_inherited(self, source: MergeInput, model: Model, *, is_model: bool) -> None:
        def add(
            states: list[State], record: InheritedRecord, read: Callable[[], Inherited]
        ) -> None:
            if all(record != state.record for state in states):
                states.append(State(source.name, record, read))

        for place, state in enumerate(model.inherited):
            states = self.inherited if is_model and place == 0 else self.earlier_inherited
            add(states, state.record, partial(_inherited_in, source, place))
        if model.undo and model.undo.record.inherited:
            with suppress(ValueError, KeyError):  # a damaged one is of no help, and does no harm
                record = model.before_last_change().inherited[0].record
                earlier = MergeInput(source.name, lambda: source.read().before_last_change())
                add(self.earlier_inherited, record, partial(_inherited_in, earlier, 0))


def _inherited_in(source: MergeInput, place: int) -> Inherited:
    return source.read().inherited[place]


def _shared_entries(card: Card) -> list[HistoryEntry]:
    return [entry for entry in card.history if not isinstance(entry, CalibrateEntry | RegionEntry)]


def _agree(entry: HistoryEntry, other: HistoryEntry | None) -> bool:
    if isinstance(entry, TaskEntry) and isinstance(other, TaskEntry):
        return entry.images == other.images
    return other is not None


def _better(entry: HistoryEntry, other: HistoryEntry | None, source: str) -> HistoryEntry:
    """Of two copies of an entry, the one that says more. Purged names are removed again later."""
    if other is None or entry == other:
        return entry
    if not _agree(entry, other):
        raise EverlearnError(
            f"{source} and another model disagree on what their task of {entry.date} taught. One "
            "had a class renamed or forgotten by version 0.1.0, which kept no record of that. "
            "Leave that one out."
        )

    def preference(copy: HistoryEntry) -> tuple[int, int, bytes]:
        names, joined = getattr(copy, "names", ()), getattr(copy, "joined", ())
        detail = len(names) + (len(joined) if isinstance(joined, list) else 0)
        return -detail, copy.clock, msgspec.json.encode(copy)

    # Only the earlier clock is sure to come before all that followed either copy.
    clock = min(entry.clock, other.clock)
    return msgspec.structs.replace(min(entry, other, key=preference), clock=clock)


def _merged(union: _Union, inputs: Sequence[_Input], history: list[HistoryEntry]) -> Model:
    prompted = _prompted(inputs)
    versions = sorted({each.version for each in inputs})
    entry = MergeEntry(models=versions, **next_header(history, version_of(versions)))
    assignment = Assignment(history)
    if overrides := assignment.renames_from_the_future(entry.time):
        entry = msgspec.structs.replace(entry, overrides=overrides)
        assignment = Assignment([*history, entry])
    if joined := [keys for keys in assignment.classes.values() if len(keys) > 1]:
        entry = msgspec.structs.replace(entry, joined=joined)
        assignment = Assignment([*history, entry])
    new_among(assignment.classes, [])  # which refuses too many
    _require_no_new_twins(set(assignment.classes), inputs)

    parts = _gathered(_chosen(union.offers.values(), assignment), inputs, assignment)
    inherited = []
    if union.inherited:
        heads = [HEAD, TRIAL_HEAD] if prompted else [HEAD]
        state = merged_inheritance(union.inherited, union.earlier_inherited, assignment, heads)
        state = state.without_cells(assignment.erased)
        inherited = [state] if state.parts else []

    held = {
        cell for part in (*parts, *(inherited[0].parts if inherited else ())) for cell in part.cells
    }
    entry = msgspec.structs.replace(
        entry,
        lost=[cell for cell in assignment.cells() if assignment.stands(cell) and cell not in held],
    )
    history = [*history, entry]
    if assignment.erased:
        history = Assignment(history).without_erased_names()
    card = replace((prompted or inputs[0]).device.design(), history=history, version=entry.version)
    arrays: Arrays = {PREFIXES: prompted.read().arrays[PREFIXES]} if prompted else {}
    return with_settled_trial(Model.of(card, arrays, parts, inherited))


def _chosen(
    offers: Iterable[_Offer], assignment: Assignment
) -> Iterator[tuple[_Offer, list[Cell]]]:
    """Parts that have each cell once, and the cells that each is to stand for.

    That is all of its own, unless devices pooled old parts in ways that overlap, or one pooled a
    part that another took back, and no model still has the rest apart.
    """
    usable = [
        at for at in offers if assignment.erased.isdisjoint(at.record.cells + at.record.traces)
    ]
    usable.sort(key=lambda at: (bool(at.record.traces), -len(at.record.cells), at.record.cells))
    taken: set[Cell] = set()
    leftovers = []
    for offer in usable:
        cells = offer.record.cells
        if taken.isdisjoint(cells) and len(set(map(assignment.fate_of, cells))) == 1:
            taken.update(cells)
            yield offer, cells
        else:
            leftovers.append(offer)
    for offer in leftovers:
        by_fate = defaultdict[Fate, list[Cell]](list)
        for cell in offer.record.cells:
            if cell not in taken:
                taken.add(cell)
                by_fate[assignment.fate_of(cell)].append(cell)
        yield from ((offer, cells) for cells in by_fate.values())


def _gathered(
    chosen: Iterable[tuple[_Offer, list[Cell]]], inputs: Sequence[_Input], assignment: Assignment
) -> list[Part]:
    """The second reading. Parts are reduced as they come, so that memory stays bounded too."""
    wanted = defaultdict[_Input, list[tuple[int, list[Cell]]]](list)
    for offer, cells in chosen:
        wanted[offer.holder].append((offer.place, cells))
    parts: list[Part] = []
    for holder in filter(wanted.__contains__, inputs):
        own = holder.read().parts
        parts += [_share_of(own[at], cells, assignment).copy() for at, cells in wanted[holder]]
        del own  # before the next is read
        parts = within_limits(parts, assignment)
    return parts


def _share_of(pool: Part, cells: list[Cell], assignment: Assignment) -> Part:
    """A pool, with only the weight of these cells. Its mean is the best guess at theirs."""
    if len(cells) == len(pool.cells):
        return pool
    wanted = set(cells)
    sizes = list(map(assignment.images_in, pool.cells))
    hashes = pool.hashes[np.repeat([cell in wanted for cell in pool.cells], sizes)]
    share = len(hashes) / pool.images
    summaries = {
        head: at._replace(
            photos=at.photos * share, freedom=at.freedom * share, scales=at.scales * share**0.5
        )
        for head, at in pool.summaries.items()
    }
    traces = [*pool.traces, *(cell for cell in pool.cells if cell not in wanted)]
    return Part(cells, len(hashes), hashes, summaries, traces)


def _on_device(model: Model, owners: Sequence[_Input], own: _Input | None) -> Model:
    """With what belongs to a device. The region and the calibration stay if all owners agree."""
    devices = [each.device for each in owners]
    first = devices[0]
    region = first.preprocessing.region
    if any(each.preprocessing.region != region for each in devices):
        region = None
        log.warning(
            "These models look at different regions. The merged one looks at the whole frame, "
            "and a device keeps its own region if it takes the merge with `everlearn merge`."
        )
    is_agreed = all(each.calibration == first.calibration for each in devices)
    assignment = model.assignment
    undone = [
        task
        for task in (own.device.undone if own else ())
        if task.version not in assignment.tasks
        and assignment.erased.isdisjoint(task.cells)
        and all(assignment.names.get(key, "") is not None for key in task.images)  # not purged
    ]
    card = replace(
        model.card,
        # A hub's name serves on any device.
        backbone=min((at.backbone for at in devices), key=lambda at: (not at.revision, repr(at))),
        precision=max(each.precision for each in devices),  # float32, if any has it
        preprocessing=replace(model.card.preprocessing, region=region),
        calibration=first.calibration if is_agreed else None,
        steps=[],
        undone=undone,
    )
    parts = [part for part in model.parts if part.cells[0][0] in assignment.tasks]
    if own and undone:
        cells = {cell for task in undone for cell in task.cells}
        parts += [part.copy() for part in own.read().parts if part.cells[0] in cells]
    return Model.of(card, model.arrays, parts, model.inherited, assignment)


def _prompted(inputs: Sequence[_Input]) -> _Input | None:
    """A model whose prompts the merged one keeps."""
    taught = [each for each in inputs if each.first_task]
    if not (prompted := next((each for each in taught if each.prompts), None)):
        return None
    kept = True
    for each in taught:
        if each.prompts is None and prompted.first_task in each.known.entries:
            kept = False
        elif each.prompts != prompted.prompts:
            raise EverlearnError(
                f"{prompted.source.name} and {each.source.name} differ in their trained prompts, "
                "so their statistics do not add up. Start every device from one model, with no "
                "prompts or with prompts.later_share=0."
            )
    if not kept:
        log.warning("One model has dropped the prompts, so the merged one has none.", extra=ADVICE)
    return prompted if kept else None


def _require_no_new_twins(names: set[str], inputs: Sequence[_Input]) -> None:
    """A model of format 1 may have twins of its own, which stay."""
    most = max((names & each.known.classes for each in inputs), key=len)
    holders = {name: each.source.name for each in inputs for name in each.known.classes}
    require_no_twins(
        sorted(names - most),
        sorted(most),
        advice=lambda name: f" `everlearn rename` can change it in {holders.get(name, 'a model')}.",
    )
