"""Refusing a change that makes a model worse on labelled field images."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from everlearn.core.loaded_model import LoadedModel
from everlearn.core.predict import class_numbers
from everlearn.errors import EverlearnError, require
from everlearn.images.checking import check_images, exact_duplicates, near_duplicates
from everlearn.images.reader import Reader
from everlearn.images.sources import LabelledImages
from everlearn.model.arrays import Floats
from everlearn.model.history import RenameEntry
from everlearn.model.model import Model
from everlearn.names import listed
from everlearn.results import CheckReport, OnProgress, Suffered
from everlearn.runtime.runtime import FLOAT, computing
from everlearn.stats.head import StatisticsHead
from everlearn.video.clips import with_frames

MAX_DROP = 0.01

Baseline = NDArray[np.float64]
"""[2, images]: how often the earlier models got each image right, and called it unknown. It is NaN
for an image whose class none of them knew."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FieldCheck:
    """Labelled field images, and how much worse a change may make a model on them."""

    images: LabelledImages
    max_drop: float = MAX_DROP
    skip_faulty: bool = False
    """Whether a merge that fails is to go on without the tasks at fault."""

    def __post_init__(self) -> None:
        require(
            isinstance(self.max_drop, Real) and 0 <= self.max_drop < 1,
            f"The drop must be a share from 0 to below 1, such as 0.01, not {self.max_drop!r}.",
        )

    def prepare(
        self,
        model: LoadedModel,
        reader: Reader,
        taught: NDArray[np.int64],
        progress: OnProgress,
        *,
        also: Sequence[str] = (),
    ) -> "Comparison":
        """Pick the images of that model's classes, and of `also`, that are not in `taught`."""
        given = _under_todays_names(self.images, model.model)
        numbers = class_numbers([*model.classes, *also], given.labels)
        if others := sorted(set(given.labels) - numbers.keys()):
            log.info("The check leaves out %s, which the model does not know.", listed(others))
        given = with_frames(given.only(numbers), reader, progress, every_class=False)
        checked = check_images(given, reader, progress, strict=False, every_class=False)
        labels = [numbers[label] for label in checked.readable.labels]
        # Taught images are left out whatever their label, as the check is there to find wrong ones.
        left_out = np.isin(checked.hashes[:, 0], taught[:, 1])
        left_out |= near_duplicates(checked.hashes, labels, taught)
        left_out |= exact_duplicates(checked.hashes, labels, taught)
        if left_out.all():
            raise EverlearnError(
                "Every check image of a known class is also taught, so the check could show "
                "nothing. Check on other images."
            )
        images = checked.only(~left_out).readable
        return Comparison(images, reader, int(left_out.sum()), float(self.max_drop), progress)


def _under_todays_names(given: LabelledImages, model: Model) -> LabelledImages:
    """Otherwise a rename on one device would take that class out of the whole fleet's check."""
    today: dict[str, str] = {}
    for entry in model.card.history:
        if isinstance(entry, RenameEntry) and entry.names:
            today[entry.names[0]] = model.assignment.names[entry.keys[0]] or entry.names[0]
    today |= {name: name for name in model.card.images}
    return replace(given, labels=[today.get(label, label) for label in given.labels])


def todays_names(earlier: Model, today: Model) -> list[str]:
    """Those of an earlier model's classes. One that has been purged keeps its own."""
    keys = earlier.assignment.classes
    return [today.assignment.names.get(keys[name][0]) or name for name in earlier.card.images]


@dataclass(frozen=True)
class Comparison:
    """Check images that are ready to compare a changed model with the ones before it."""

    images: LabelledImages
    reader: Reader
    taught: int
    """How many images were left out, because the model has learned them."""
    max_drop: float
    progress: OnProgress
    _tokens_by_encoder: dict[str, list[Floats]] = field(default_factory=dict)
    """So that models with the same frozen encoder share one pass over the images."""

    @computing()
    def baseline(self, earlier_models: Iterable[LoadedModel], today: Model) -> Baseline:
        labels = np.array(self.images.labels)
        sums = np.zeros((2, len(labels)))
        models_knowing = np.zeros(len(labels))
        for earlier in earlier_models:
            names = todays_names(earlier.model, today)
            known = np.isin(labels, names)
            if known.any():
                answers, unknown = self._answers(earlier, names)
                sums += np.array([answers == labels, unknown]) * known
                models_knowing += known
        return sums / models_knowing

    @computing()
    def report(self, before: Baseline, new: LoadedModel) -> CheckReport:
        labels = np.array(self.images.labels)
        answers, unknown = self._answers(new, new.classes)
        after = np.array([answers == labels, unknown], float)

        def figures(images: NDArray[np.bool_] | slice) -> dict[str, float]:
            accuracy_before, unknown_before = before[:, images].mean(axis=1).tolist()
            accuracy_after, unknown_after = after[:, images].mean(axis=1).tolist()
            return {
                "accuracy_before": accuracy_before,
                "accuracy_after": accuracy_after,
                "unknown_before": unknown_before,
                "unknown_after": unknown_after,
            }

        changed_classes = [
            Suffered(label=name, images=int((labels == name).sum()), **figures(labels == name))
            for name in np.unique(labels[(before != after).any(axis=0)]).tolist()
        ]
        suffered = [each for each in changed_classes if loss_of(each) > 0]
        report = CheckReport(
            passed=False,
            images=len(labels),
            taught=self.taught,
            suffered=sorted(suffered, key=lambda each: -loss_of(each) * each.images),
            at_fault=[],
            **figures(~np.isnan(before[0])),
        )
        return replace(report, passed=loss_of(report) <= self.max_drop + 1e-9)

    @computing()
    def harmed_classes(self, before: Baseline, new: LoadedModel) -> Counter[str]:
        """For each class, the images that fare worse and are of it, or are now taken for it."""
        labels = np.array(self.images.labels)
        answers, unknown = self._answers(new, new.classes)
        worse = ((answers == labels) < before[0]) | (unknown > before[1])
        return Counter([*labels[worse].tolist(), *answers[worse].tolist()])

    def _answers(
        self, model: LoadedModel, names: Sequence[str]
    ) -> tuple[NDArray[np.str_], NDArray[np.bool_]]:
        """Each image's best class, and whether it is unknown."""
        if not names:
            return np.full(len(self.images.labels), ""), np.ones(len(self.images.labels), bool)
        labels: list[str] = []
        unknown: list[bool] = []
        for answers in map(model.method.classifier.head.answer, self._tokens(model)):
            labels += [names[number] for number in answers.label]
            unknown += answers.unknown.tolist()
        return np.array(labels), np.array(unknown)

    def _tokens(self, model: LoadedModel) -> Iterable[Floats]:
        encoder_id = model.method.classifier.encoder_id
        if encoder_id is None:
            return self._encoded(model, kept_bytes=0)
        # Places take sixteen times the memory of the rest, so they are kept only if they are read.
        head = model.method.classifier.head
        reads_places = isinstance(head, StatisticsHead) and head.places is not None
        count = model.backbone.tokens_given(places=reads_places)
        kept = self._tokens_by_encoder.get(encoder_id)
        if not kept or kept[0].shape[1] < count:
            kept_bytes = FLOAT * count * model.backbone.width * len(self.images.images)
            batches = self._encoded(model, kept_bytes=kept_bytes)
            kept = self._tokens_by_encoder[encoder_id] = [at[:, :count].copy() for at in batches]
        return kept

    def _encoded(self, model: LoadedModel, *, kept_bytes: int) -> Iterator[Floats]:
        images = self.images.images
        encoder = model.method.classifier.encoder
        plan = encoder.plan(len(images), self.reader.memory(images, training=False) + kept_bytes)
        done = 0
        for tokens in encoder.encode(plan, self.reader.plain_views(images)):
            done += len(tokens)
            self.progress("scoring the check images", done, len(images))
            yield tokens


def loss_of(figures: CheckReport | Suffered) -> float:
    return max(
        figures.accuracy_before - figures.accuracy_after,
        figures.unknown_after - figures.unknown_before,
    )
