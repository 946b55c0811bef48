"""Refusing a change that makes a model worse on labelled field images."""

import logging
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
from everlearn.model.card import Card
from everlearn.model.history import RenameEntry
from everlearn.model.model import Floats
from everlearn.names import listed
from everlearn.results import CheckReport, OnProgress, Suffered
from everlearn.runtime.runtime import FLOAT, computing
from everlearn.video.clips import with_frames

MAX_DROP = 0.01

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FieldCheck:
    """Labelled field images, and how much worse a change may make a model on them."""

    images: LabelledImages
    max_drop: float = MAX_DROP

    def __post_init__(self) -> None:
        require(
            isinstance(self.max_drop, Real) and 0 <= self.max_drop < 1,
            f"The drop must be a share from 0 to below 1, such as 0.01, not {self.max_drop!r}.",
        )

    def prepare(
        self, model: LoadedModel, reader: Reader, taught: NDArray[np.int64], progress: OnProgress
    ) -> "Comparison":
        """Pick the images of that model's classes that are not in `taught`. Raises if none."""
        given = _under_todays_names(self.images, model.card)
        numbers = class_numbers(model, given.labels)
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


def _under_todays_names(given: LabelledImages, card: Card) -> LabelledImages:
    """Otherwise a rename on one device would take that class out of the whole fleet's check."""
    names = card.names
    today: dict[str, str] = {}
    for entry in card.history:
        if isinstance(entry, RenameEntry) and entry.names and entry.keys[0] in names:
            today[entry.names[0]] = names[entry.keys[0]]
    today |= {name: name for name in card.classes}
    return replace(given, labels=[today.get(label, label) for label in given.labels])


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
    def report(self, earlier_models: Iterable[LoadedModel], new: LoadedModel) -> CheckReport:
        labels = np.array(self.images.labels)
        after = self._correct_and_unknown(new, new.classes)
        before = self._mean_outcomes(earlier_models, new.card)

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
        suffered = [each for each in changed_classes if _loss(each) > 0]
        report = CheckReport(
            passed=False,
            images=len(labels),
            taught=self.taught,
            suffered=sorted(suffered, key=lambda each: -_loss(each) * each.images),
            **figures(~np.isnan(before[0])),
        )
        return replace(report, passed=_loss(report) <= self.max_drop + 1e-9)

    def _mean_outcomes(
        self, earlier_models: Iterable[LoadedModel], today: Card
    ) -> NDArray[np.float64]:
        """Each image's marks, as the mean over the old models that knew its class."""
        labels = np.array(self.images.labels)
        names = today.names
        sums = np.zeros((2, len(labels)))
        models_knowing = np.zeros(len(labels))
        for old in earlier_models:
            renamed = [
                next((names[key] for key in origin.keys if key in names), name)
                for name, origin in zip(old.classes, old.card.origins, strict=True)
            ]
            known = np.isin(labels, renamed)
            if known.any():
                sums += self._correct_and_unknown(old, renamed) * known
                models_knowing += known
        return sums / models_knowing

    def _correct_and_unknown(self, model: LoadedModel, names: Sequence[str]) -> NDArray[np.float64]:
        """[2, images]: whether each is right, and whether it is unknown."""
        labels: list[str] = []
        unknown: list[bool] = []
        for answers in map(model.method.classifier.head.answer, self._tokens(model)):
            labels += [names[number] for number in answers.label]
            unknown += answers.unknown.tolist()
        return np.array([np.array(labels) == np.array(self.images.labels), unknown], float)

    def _tokens(self, model: LoadedModel) -> Iterable[Floats]:
        encoder_id = model.method.classifier.encoder_id
        if encoder_id is None:
            return self._encoded(model, kept_bytes=0)
        if encoder_id not in self._tokens_by_encoder:
            width = model.backbone.feature_count
            kept_bytes = FLOAT * width * len(self.images.images)
            self._tokens_by_encoder[encoder_id] = list(self._encoded(model, kept_bytes=kept_bytes))
        return self._tokens_by_encoder[encoder_id]

    def _encoded(self, model: LoadedModel, *, kept_bytes: int) -> Iterator[Floats]:
        images = self.images.images
        encoder = model.method.classifier.encoder
        plan = encoder.plan(len(images), self.reader.memory(images, training=False) + kept_bytes)
        done = 0
        for tokens in encoder.encode(plan, self.reader.plain_views(images)):
            done += len(tokens)
            self.progress("scoring the check images", done, len(images))
            yield tokens


def _loss(figures: CheckReport | Suffered) -> float:
    return max(
        figures.accuracy_before - figures.accuracy_after,
        figures.unknown_after - figures.unknown_before,
    )
