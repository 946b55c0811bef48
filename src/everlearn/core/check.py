"""Refusing a change that makes a model worse on labelled field images."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from everlearn.core.loaded_model import LoadedModel
from everlearn.core.predict import class_numbers
from everlearn.errors import CheckFailed, EverlearnError, require
from everlearn.images.checking import check_images, exact_duplicates, near_duplicates
from everlearn.images.reader import Reader
from everlearn.images.sources import LabelledImages
from everlearn.merging.merge import Source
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
class Gate:
    given: LabelledImages
    max_drop: float = MAX_DROP

    def __post_init__(self) -> None:
        require(
            isinstance(self.max_drop, Real) and 0 <= self.max_drop < 1,
            f"The drop must be a share from 0 to below 1, such as 0.01, not {self.max_drop!r}.",
        )

    def prepared(
        self, model: LoadedModel, reader: Reader, taught: NDArray[np.int64], progress: OnProgress
    ) -> "Comparison":
        """With the images of that model's classes that are not in `taught`. Raises if none."""
        given = _under_todays_names(self.given, model.card)
        numbers = class_numbers(model, given.labels)
        if others := sorted(set(given.labels) - numbers.keys()):
            log.info("The check leaves out %s, which the model does not know.", listed(others))
        given = with_frames(given.only(numbers), reader, progress, every_class=False)
        checked = check_images(given, reader, progress, strict=False, every_class=False)
        labels = [numbers[label] for label in checked.readable.labels]
        # Under any label, since a wrong one is what the check is for.
        left_out = np.isin(checked.hashes[:, 0], taught[:, 1])
        left_out |= near_duplicates(checked.hashes, labels, taught) | exact_duplicates(
            checked.hashes, labels, taught
        )
        if left_out.all():
            raise EverlearnError(
                "Every check image of a known class is also taught, so the check could show "
                "nothing. Check on other images."
            )
        images = checked.only(~left_out).readable
        return Comparison(images, reader, int(left_out.sum()), float(self.max_drop), progress)

    def after_merge(
        self, merged: LoadedModel, olds: Iterable[Source], progress: OnProgress
    ) -> CheckReport:
        comparison = self.prepared(merged, merged.reader, merged.model.hashes, progress)
        return comparison.report((merged.changed_to(at.read()) for at in olds), merged)


def _under_todays_names(given: LabelledImages, card: Card) -> LabelledImages:
    """Or a rename on one device would take that class out of the whole fleet's check."""
    names, today = card.names, dict[str, str]()
    for entry in card.history:
        if isinstance(entry, RenameEntry) and entry.names and entry.keys[0] in names:
            today[entry.names[0]] = names[entry.keys[0]]
    today |= {name: name for name in card.classes}
    return replace(given, labels=[today.get(label, label) for label in given.labels])


@dataclass(frozen=True)
class Comparison:
    images: LabelledImages
    reader: Reader
    taught: int
    max_drop: float
    progress: OnProgress
    _features: dict[str, list[Floats]] = field(default_factory=dict)
    """By the prompts that they were read under, so that frozen models share one pass."""

    @computing()
    def report(self, olds: Iterable[LoadedModel], new: LoadedModel) -> CheckReport:
        """An image's mark from before is the mean over the old models that knew its class."""
        labels, names = np.array(self.images.labels), new.card.names
        after = self._marks(new, new.classes)
        sums, knowing = np.zeros_like(after), np.zeros(len(labels))
        for old in olds:
            renamed = [
                next((names[key] for key in origin.keys if key in names), name)
                for name, origin in zip(old.classes, old.card.origins, strict=True)
            ]
            if (known := np.isin(labels, renamed)).any():
                sums += self._marks(old, renamed) * known
                knowing += known
        before = sums / knowing

        def figures(images: NDArray[np.bool_]) -> dict[str, float]:
            was, now = (marks[:, images].mean(axis=1).tolist() for marks in (before, after))
            return {
                "accuracy_before": was[0],
                "accuracy_after": now[0],
                "unknown_before": was[1],
                "unknown_after": now[1],
            }

        classes = (
            Suffered(label=name, images=int((labels == name).sum()), **figures(labels == name))
            for name in np.unique(labels[(before != after).any(axis=0)]).tolist()
        )
        suffered = [each for each in classes if _loss(each) > 0]
        report = CheckReport(
            passed=False,
            images=len(labels),
            taught=self.taught,
            suffered=sorted(suffered, key=lambda each: -_loss(each) * each.images),
            **figures(knowing > 0),
        )
        return replace(report, passed=_loss(report) <= self.max_drop + 1e-9)

    def _marks(self, model: LoadedModel, names: Sequence[str]) -> NDArray[np.float64]:
        """[2, images]: whether each is right, and whether it is unknown."""
        labels, unknown = list[str](), list[bool]()
        for answers in map(model.method.classifier.head.answer, self._tokens(model)):
            labels += [names[at] for at in answers.label]
            unknown += answers.unknown.tolist()
        return np.array([np.array(labels) == np.array(self.images.labels), unknown], float)

    def _tokens(self, model: LoadedModel) -> Iterable[Floats]:
        key = model.method.classifier.encoder_id
        if key is None:
            return self._encoded(model, kept_bytes=0)
        if key not in self._features:
            width = model.backbone.feature_count
            kept_bytes = FLOAT * width * len(self.images.images)
            self._features[key] = list(self._encoded(model, kept_bytes=kept_bytes))
        return self._features[key]

    def _encoded(self, model: LoadedModel, *, kept_bytes: int) -> Iterator[Floats]:
        images, encoder, done = self.images.images, model.method.classifier.encoder, 0
        plan = encoder.plan(len(images), self.reader.memory(images, training=False) + kept_bytes)
        for tokens in encoder.encode(plan, self.reader.plain_views(images)):
            self.progress("scoring the check images", done := done + len(tokens), len(images))
            yield tokens


def _loss(figures: CheckReport | Suffered) -> float:
    return max(
        figures.accuracy_before - figures.accuracy_after,
        figures.unknown_after - figures.unknown_before,
    )


def summary(report: CheckReport) -> str:
    return (
        f"On {report.images} check images, accuracy goes from {report.accuracy_before:.1%} "
        f"to {report.accuracy_after:.1%}, and the unknown share from {report.unknown_before:.1%} "
        f"to {report.unknown_after:.1%}."
    )


def require_passed(report: CheckReport | None) -> None:
    if report and not report.passed:
        raise CheckFailed(
            f"The check failed, so nothing was changed. {summary(report)} The classes that "
            f"suffered are {listed(each.label for each in report.suffered)}. Look for a wrong "
            "label or a look-alike. More classes to choose from also cost accuracy, so raise "
            "--max-drop if this change brings many.",
            report,
        )
