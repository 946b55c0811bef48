"""One model from several, with what one learner would have made of all their tasks.

Each is read twice, first for its card and then for its arrays, so only one is in memory at a time.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from everlearn.errors import EverlearnError, require
from everlearn.merging.compatible import Likeness
from everlearn.merging.ledger import Ledger, Share, State, Union
from everlearn.merging.notices import announce
from everlearn.merging.sums import HashSums, HeadSums, without_negative_variance
from everlearn.methods.trial import (
    head_names,
    keep_classes_in_all_heads,
    lead_of,
    prompts_digest,
    prompts_with_lead,
)
from everlearn.model.card import Card
from everlearn.model.file_format import read_model
from everlearn.model.history import (
    CalibrateEntry,
    ForgetEntry,
    MergeEntry,
    TaskEntry,
    next_header,
    version_of,
)
from everlearn.model.model import HASHES, Model, digest_of
from everlearn.model.tensor_file import damaged
from everlearn.names import listed, new_among, require_no_twins
from everlearn.recipes.parts import Statistics
from everlearn.results import ADVICE
from everlearn.stats.calibration import Calibration, pooled
from everlearn.stats.head import HEAD, StatisticsHead, named_arrays, stored_head
from everlearn.stats.moments import Moments

# The order in which states are drawn on. It changes the result only by rounding.
MODEL, LAST_MERGE, BASE, UNDO = range(4)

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


@dataclass(frozen=True, eq=False)
class Part:
    """What is remembered of a model, or of an earlier state of one, between its two readings."""

    rank: int
    state: State
    source: MergeInput
    design: Card
    features: dict[str, int]
    calibrations: dict[str, Calibration]
    """Both for each head."""
    images: float
    prompts: str | None
    """A digest of those that it has trained."""

    def read(self) -> Model:
        if (model := self.source.read()).card.version != self.state.version:
            raise EverlearnError(f"{self.source.name} changed during the merge. Run it again.")
        return model


def merge(
    models: Sequence[MergeInput],
    bases: Sequence[MergeInput] = (),
    *,
    replacing: MergeInput | None = None,
) -> Model:
    """`replacing` is a model whose place the result is to take, which must lose nothing by it."""
    require(bool(models), "Name at least one model to merge.")
    gathered = Gathering()
    for source in models:
        gathered.add_model(source)
    if replacing:
        gathered.add_replaced(replacing)
    for source in bases:
        gathered.add_base(source)
    parts = sorted(gathered.parts.values(), key=lambda part: (part.rank, part.state.version))
    given = [part for part in parts if part.rank == MODEL]
    union = Union(gathered.ledger, [part.state for part in given])
    affected = [part.state for part in given] + gathered.replaced_states
    if union.history and isinstance(last := union.history[-1], MergeEntry):
        # One model has all that the others have. It keeps its version, as devices that take it do.
        for part in given:
            if (part.state.version, len(part.state.entries)) == (last.version, len(union.history)):
                announce(union, affected)
                model = part.read()
                return Model(gathered.placed(model.card), model.arrays)

    prompted = _prompted(given)
    parts = [part for part in parts if not prompted or part.prompts == prompted.prompts]
    new_among(union.classes, [])  # which refuses too many
    _require_no_new_twins(union, given)
    if (shares := union.shares([part.state for part in parts])) is None:
        raise _unknown_past(given, gathered.ledger, had_base=bool(bases))
    model = _model_of(union, given, list(zip(parts, shares, strict=True)), prompted)
    announce(union, affected)
    return replace(model, card=gathered.placed(model.card))


class Gathering:
    """The first reading: the models' histories, and every state that may help to part them."""

    def __init__(self) -> None:
        self.ledger, self.likeness, self.parts = Ledger(), Likeness(), dict[str, Part]()
        self._designs: list[Card] = []
        self._replaced: Card | None = None
        self.replaced_states: list[State] = []

    def add_model(self, source: MergeInput) -> None:
        model = source.read()
        self.likeness.require(model.card, source.name)
        self._designs.append(_located_design(model.card))
        self._add(MODEL, source, model, self.ledger.enter(model.card, source.name))
        self._add_snapshots(source, model)

    def add_base(self, source: MergeInput) -> None:
        model = source.read()
        self.likeness.require(model.card, source.name)
        if model.card.history and not any(map(self.ledger.knows, model.card.history)):
            log.warning("%s shares no past with these models, and is left out.", source.name)
        self._add_earlier(BASE, source, model)
        self._add_snapshots(source, model)

    def add_replaced(self, source: MergeInput) -> None:
        model = source.read()
        if lost := self.ledger.lacks(model.card):
            raise EverlearnError(
                f"{source.name} exists, and has {len(lost)} task(s) or other change(s) that these "
                f"models lack, the last of {lost[-1].time}. They would be lost, so it is left as "
                "it is. Merge it too, into a file of another name, or delete it."
            )
        self.likeness.require(model.card, source.name)
        self._replaced = _located_design(model.card)
        self.replaced_states = [self.ledger.state(model.card, source.name)]
        self._add_earlier(BASE, source, model)
        self._add_snapshots(source, model)

    def placed(self, card: Card) -> Card:
        """With what belongs to a device: its backbone's place, its precision and its region."""
        designs = [self._replaced] if self._replaced else self._designs
        regions = {each.preprocessing.region for each in designs}
        if len(regions) > 1:
            log.warning(
                "These models look at different regions. The merged one looks at the whole frame, "
                "and a device keeps its own region if it takes the merge with `everlearn merge`."
            )
        region = regions.pop() if len(regions) == 1 else None
        backbones = (each.backbone for each in designs)
        return replace(
            card,
            # A hub's name serves on any device.
            backbone=min(backbones, key=lambda each: (each.revision is None, repr(each))),
            precision=max(each.precision for each in designs),  # float32, if any has it
            preprocessing=replace(card.preprocessing, region=region, range=self.likeness.range),
        )

    def _add_snapshots(self, source: MergeInput, model: Model) -> None:
        for rank, kind in ((LAST_MERGE, "base"), (UNDO, "undo")):
            snapshot = getattr(model, kind)
            if snapshot and snapshot.record.card.version not in self.parts:
                with suppress(ValueError):  # a damaged one is of no help, and does no harm
                    earlier = MergeInput(source.name, partial(_snapshot_in, source, kind))
                    self._add_earlier(rank, earlier, snapshot.restored(model))

    def _add_earlier(self, rank: int, source: MergeInput, model: Model) -> None:
        if model.card.version not in self.parts and not self.ledger.lacks(model.card):
            self._add(rank, source, model, self.ledger.state(model.card, source.name))

    def _add(self, rank: int, source: MergeInput, model: Model, state: State) -> None:
        arrays, classes = model.arrays, len(model.card.classes)
        try:
            features = {name: len(arrays[f"{name}.scatter"]) for name in head_names(arrays)}
            heads = {
                name: stored_head(arrays, name, classes=classes, features=count)
                for name, count in features.items()
            }
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(Path(source.name), error) from error
        self.parts[state.version] = Part(
            rank=rank,
            state=state,
            source=source,
            design=model.card.design(),
            features=features,
            calibrations={name: at.without_classes() for name, (_, at) in heads.items()},
            images=heads[HEAD][0].images,
            prompts=prompts_digest(arrays),
        )


def _located_design(card: Card) -> Card:
    return replace(card.design(), backbone=card.backbone)


def _snapshot_in(source: MergeInput, kind: str) -> Model:
    model = source.read()
    return snapshot.restored(model) if (snapshot := getattr(model, kind)) else model


def _prompted(given: Sequence[Part]) -> Part | None:
    """A model whose prompts the merged one keeps."""
    taught = [part for part in given if len(part.state.entries)]
    if not (prompted := next((part for part in taught if part.prompts), None)):
        return None
    trained_in, kept = prompted.state.entries[0], True
    for part in taught:
        if part.prompts is None and trained_in in part.state.entries:
            kept = False
        elif part.prompts != prompted.prompts:
            raise EverlearnError(
                f"{prompted.source.name} and {part.source.name} differ in their trained prompts, "
                "so their statistics do not add up. Start every device from one model, with no "
                "prompts or with prompts.later_share=0."
            )
    if not kept:
        log.warning("One model has dropped the prompts, so the merged one has none.", extra=ADVICE)
    return prompted if kept else None


def _require_no_new_twins(union: Union, given: Sequence[Part]) -> None:
    """A model of format 1 may have twins of its own, which stay."""
    names = set(union.classes)
    most = max((names.intersection(part.state.classes) for part in given), key=len)
    holders = {name: part.source.name for part in given for name in part.state.classes}
    require_no_twins(
        sorted(names - most),
        sorted(most),
        advice=lambda name: f" It is in {holders[name]}, where `everlearn rename` can change it.",
    )


def _model_of(
    union: Union,
    given: Sequence[Part],
    shares: Sequence[tuple[Part, Share]],
    prompted: Part | None,
) -> Model:
    first, classes = prompted or given[0], list(union.classes)
    heads = list(prompted.features) if prompted else [HEAD]
    arrays, lead = _summed(shares, {name: first.features[name] for name in heads}, classes)
    for name in heads:
        if any(isinstance(entry, ForgetEntry) for entry in union.history):
            arrays[f"{name}.scatter"] = without_negative_variance(arrays[f"{name}.scatter"])
        parts = [part for part in given if name in part.calibrations]
        parts.sort(key=partial(_last_calibrated, union), reverse=True)
        calibration = pooled(
            [part.calibrations[name] for part in parts],
            images=[part.images for part in parts],
            distances=arrays[f"{name}.distances"],
        )
        arrays |= named_arrays(calibration, name)
    if prompted:
        arrays |= prompts_with_lead(prompted.read().arrays, lead)
    try:
        for name in heads:
            blank = Moments.zeros(classes=0, features=first.features[name])
            StatisticsHead(Statistics(), (), 1, blank).restored(arrays, len(classes), name)
    except ValueError as error:
        raise EverlearnError(
            f"The merged model would not open ({error}). One of the models may be damaged."
        ) from error
    versions = [part.state.version for part in given]
    header = next_header(union.history, version_of(versions, digest_of(arrays)))
    card = replace(first.design, history=union.history)
    card = card.recording(MergeEntry(models=versions, **header), union.classes)
    return Model(card, arrays if classes else keep_classes_in_all_heads(arrays, []))


def _summed(
    shares: Sequence[tuple[Part, Share]], features: dict[str, int], classes: Sequence[str]
) -> tuple[dict[str, Any], float]:
    """The heads' arrays with the hashes, and the lead of any prompts."""
    heads = [HeadSums(at, classes=len(classes), features=count) for at, count in features.items()]
    hashes, lead = HashSums(), 0.0
    for part, share in shares:
        if share.weight or share.weights.any():
            arrays = part.read().arrays
            for head in heads:
                head.add(arrays, share)
            hashes.add(arrays, share)
            lead += share.weight * lead_of(arrays)
            del arrays  # before the next is read
    if repeated := Counter(classes[at] for at in hashes.repeated()):
        log.warning(
            "%d image(s) of %s were taught to several of these models apart, and so count more "
            "than once. Teach shared photos on one device only.",
            *(repeated.total(), listed(repeated)),
            extra=ADVICE,
        )
    if count := hashes.newly_in_two_classes():
        message = "%d image(s) were taught to these models under two names, and count for both."
        log.warning(message, count, extra=ADVICE)
    found: dict[str, Any] = {name: array for head in heads for name, array in head.arrays().items()}
    found[HASHES] = hashes.hashes()
    return found, lead


def _last_calibrated(union: Union, part: Part) -> int:
    entries = union.history_of(part.state)
    return max((entry.clock for entry in entries if isinstance(entry, CalibrateEntry)), default=0)


def _unknown_past(given: Sequence[Part], ledger: Ledger, *, had_base: bool) -> EverlearnError:
    tasks = [at for at, entry in enumerate(ledger.entries) if isinstance(entry, TaskEntry)]
    sharing = np.sum([np.isin(tasks, part.state.entries) for part in given], axis=0) > 1
    shared = np.array(tasks)[sharing]
    names = [part.source.name for part in given if np.isin(shared, part.state.entries).any()]
    advice = "Give --base once more, with" if had_base else "Give --base with"
    return EverlearnError(
        f"{listed(names)} share {len(shared)} task(s), which cannot be told apart from what each "
        f"has learned since, and would count twice. {advice} a copy of the model from when they "
        "parted, or a folder of earlier copies."
    )
