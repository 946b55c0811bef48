"""Exporting a model. The file takes its place only once ONNX Runtime agrees with the learner."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
import onnx

from everlearn.core.exported_model import ExportedModel
from everlearn.core.loaded_model import LoadedModel
from everlearn.encoders.precision import made_up_images
from everlearn.errors import NOT_FINITE, EverlearnError, cause_of, require
from everlearn.export.graph import whole_graph
from everlearn.export.onnx_file import read_properties, write_onnx
from everlearn.images.checking import report_skipped
from everlearn.images.sources import ImageSource, Pixels
from everlearn.model.export_metadata import PREFIX, ExportPreprocessing, Metadata
from everlearn.results import Answers, OnProgress, Skipped, no_progress
from everlearn.runtime.device import release_freed_memory
from everlearn.runtime.files import holds_nothing, locked, write_atomically
from everlearn.runtime.iterators import chunks
from everlearn.runtime.runtime import Plan, computing
from everlearn.stats.head import StatisticsHead

OPSETS = range(14, 21)
PRECISIONS = ("float32", "int8")
# The largest difference in any score that an export in float32 may have.
TOLERANCE = 1e-3
# Limits for int8. On four real models, its mean difference was 0.01 to 0.08.
LEAST_AGREEMENT = 0.95
LEAST_UNKNOWN_AGREEMENT = 0.9
MOST_MEAN_DIFFERENCE = 0.1
# Made-up images are like no class, so any label will do that has this share of the best score.
NEAR_TIE = 2 / 3
# Batches of three and a last of one, so that neither is the size that was traced.
MADE_UP_IMAGES = 7
BATCH = 3


@dataclass(frozen=True)
class ExportReport:
    version: str
    bytes: int
    opset: int
    precision: str
    images: int
    made_up: bool
    """Whether it was checked on made-up images, for want of the user's."""
    largest_difference: float
    """The largest in any class's score, or in the similarity that decides "unknown"."""
    agreement: float
    """The share of the images with the learner's label."""
    unknown_agreement: float


@dataclass(frozen=True)
class _Comparison:
    """An export's answer for one image, against the learner's."""

    difference: float
    same_label: bool
    same_unknown: bool
    near_tie: bool
    """Whether the export's label is the learner's, or nearly ties with it."""


@computing()
def export(
    loaded: LoadedModel,
    out: Path,
    *,
    opset: int,
    precision: str,
    images: Sequence[ImageSource] = (),
    progress: OnProgress = no_progress,
) -> ExportReport:
    """Write the model to `out`, and check it on the images, or else on made-up ones.

    The model must be loaded on the CPU, in float32.
    """
    require(opset in OPSETS, f"The opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset}.")
    require(precision in PRECISIONS, f"An export's precision is {' or '.join(PRECISIONS)}.")
    _require_replaceable(out)
    made_up = not images
    sources = images or made_up_images(loaded.card.preprocessing.size, MADE_UP_IMAGES)
    comparisons: list[_Comparison] = []

    def write_and_check(draft: Path) -> None:
        write_onnx(_graph_with_metadata(loaded, opset, precision), draft)
        release_freed_memory()
        comparisons.extend(_compare(loaded, ExportedModel(draft), sources, progress))
        if precision == "int8":
            _require_int8_agreement(comparisons, made_up=made_up)
        else:
            _require_same_scores(comparisons, loaded.card.method)

    with locked(out):
        write_atomically(out, write_and_check)
    return ExportReport(
        version=loaded.version,
        bytes=out.stat().st_size,
        opset=opset,
        precision=precision,
        images=len(comparisons),
        made_up=made_up,
        largest_difference=max(image.difference for image in comparisons),
        agreement=fmean(image.same_label for image in comparisons),
        unknown_agreement=fmean(image.same_unknown for image in comparisons),
    )


def _require_replaceable(out: Path) -> None:
    """Only an export may be written over, since it can be made again from its model."""
    if holds_nothing(out):
        return
    with suppress(ValueError, OSError):
        if f"{PREFIX}format" in read_properties(out):
            return
    raise EverlearnError(
        f"{out} exists and is not a whole export of everlearn. Move it away, or name another file."
    )


def _graph_with_metadata(loaded: LoadedModel, opset: int, precision: str) -> onnx.ModelProto:
    card = loaded.card
    if not card.classes:
        raise EverlearnError("This model knows no classes yet. Teach it before exporting it.")
    if loaded.backbone.other is not None:
        raise EverlearnError(
            f"This {card.method} model cannot be exported, as it takes its queries from another "
            f"network, {loaded.recipe.query}. Make one with prompts.query=backbone."
        )
    try:
        graph = whole_graph(loaded, opset, int8=precision == "int8")
    except (RuntimeError, ValueError, TypeError) as error:
        raise EverlearnError(
            f"This {card.method} model cannot be expressed in ONNX at opset {opset}: "
            f"{cause_of(error)[:300]}. Try another --opset, or another method."
        ) from error
    onnx.helper.set_model_props(graph, _metadata(loaded, precision).texts())
    return graph


def _metadata(loaded: LoadedModel, precision: str) -> Metadata:
    card = loaded.card
    head = loaded.method.classifier.head
    threshold = head.threshold if isinstance(head, StatisticsHead) else -math.inf
    preprocessing = replace(card.preprocessing, region=loaded.reader.region)
    return Metadata(
        classes=card.classes,
        preprocessing=ExportPreprocessing(
            view=loaded.recipe.images.test,
            filter=loaded.recipe.images.test_filter,
            **vars(preprocessing),
        ),
        threshold=threshold if math.isfinite(threshold) else None,
        method=card.method,
        backbone_sha256=card.backbone.sha256,
        precision=precision,
        version=card.version,
    )


def _compare(
    loaded: LoadedModel,
    exported: ExportedModel,
    sources: Sequence[ImageSource],
    progress: OnProgress,
) -> list[_Comparison]:
    """Run the learner and the export on each image that can be read."""
    comparisons = []
    skipped: dict[int, Skipped] = {}
    for batch in chunks(loaded.reader.test_views(sources, skipped), BATCH):
        for comparison in _compare_batch(loaded, exported, batch):
            comparisons.append(comparison)
            progress("checking", len(comparisons) + len(skipped), len(sources))
    report_skipped(list(skipped.values()), len(sources), strict=False)
    if not all(math.isfinite(image.difference) for image in comparisons):
        raise EverlearnError(NOT_FINITE)
    return comparisons


def _compare_batch(
    loaded: LoadedModel, exported: ExportedModel, batch: list[Pixels]
) -> Iterator[_Comparison]:
    parts = loaded.method.classifier.answers(Plan(micro_batch=BATCH), batch)
    expected = Answers(*map(np.concatenate, zip(*parts, strict=True)))
    try:
        actual = exported.run(batch)
        if any(len(output) != len(batch) for output in actual):
            raise ValueError("its batch has a fixed size")
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise EverlearnError(
            f"This {loaded.card.method} model does not run in ONNX Runtime "
            f"({cause_of(error)[:300]}), so nothing was written. Try another --opset."
        ) from error
    differences = np.maximum(
        abs(actual.scores - expected.scores).max(axis=1),
        abs(actual.similarity - expected.similarity),
    )
    for row, scores in enumerate(expected.scores):
        yield _Comparison(
            difference=float(differences[row]),
            same_label=bool(actual.label[row] == expected.label[row]),
            same_unknown=bool(actual.unknown[row] == expected.unknown[row]),
            near_tie=bool(scores[actual.label[row]] >= NEAR_TIE * scores.max()),
        )


def _require_same_scores(comparisons: list[_Comparison], method: str) -> None:
    largest = max(image.difference for image in comparisons)
    if largest > TOLERANCE:
        raise EverlearnError(
            f"In ONNX Runtime, this {method} model's scores differ from the "
            f"learner's by {largest:.2g}, so nothing was written. Try another --opset."
        )


def _require_int8_agreement(comparisons: list[_Comparison], *, made_up: bool) -> None:
    difference = fmean(image.difference for image in comparisons)
    same_label = fmean(image.same_label for image in comparisons)
    same_unknown = fmean(image.same_unknown for image in comparisons)
    near_tie = fmean(image.near_tie for image in comparisons)
    if (
        (near_tie if made_up else same_label) < LEAST_AGREEMENT
        or same_unknown < LEAST_UNKNOWN_AGREEMENT
        or difference > MOST_MEAN_DIFFERENCE
    ):
        images = "made-up images" if made_up else "images"
        raise EverlearnError(
            f"In int8, this model gives the learner's label for {same_label:.0%} of "
            f'{len(comparisons)} {images} and its "unknown" for '
            f"{same_unknown:.0%}, and scores differ by {difference:.2f} on average, so "
            "nothing was written. Export it in float32, or give --check more photos of your own."
        )
