"""Exporting a model. The file takes its place only once ONNX Runtime agrees with the learner."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from everlearn.core.loaded_model import LoadedModel
from everlearn.encoders.precision import made_up_images
from everlearn.errors import NOT_FINITE, EverlearnError, cause_of, require
from everlearn.export.graph import whole_graph
from everlearn.export.reading import read_properties
from everlearn.images.checking import report_skipped
from everlearn.images.sources import ImageSource, Pixels
from everlearn.model.export_metadata import PREFIX, ExportPreprocessing, Metadata
from everlearn.predictor import Export
from everlearn.results import Answers, OnProgress, Skipped, no_progress
from everlearn.runtime.files import holds_nothing, locked, write_atomically
from everlearn.runtime.iterators import chunks
from everlearn.runtime.runtime import Plan, computing
from everlearn.stats.head import StatisticsHead

OPSETS = range(14, 21)
PRECISIONS = ("float32", "int8")
TOLERANCE = 1e-3
# Limits for int8. On four real models, its mean difference was 0.01 to 0.08.
LEAST_AGREEMENT, LEAST_UNKNOWN_AGREEMENT, MOST_MEAN_DIFFERENCE = 0.95, 0.9, 0.1
# Made-up images are like no class, so two often come this near, and either label will do.
NEAR_TIE = 2 / 3
# Batches of three and a last of one, so that neither is the size that was traced.
MADE_UP_IMAGES, BATCH = 7, 3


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
    """In any class's score, or in the similarity that decides "unknown"."""
    agreement: float
    """The share of the images with the learner's label."""
    unknown_agreement: float


class _Comparison(NamedTuple):
    """Of an export's answer with the learner's, for one image or as the mean of several."""

    difference: float
    same_label: float
    same_unknown: float
    near_tie: float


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
    """The model must be loaded on the CPU, in float32."""
    require(opset in OPSETS, f"The opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset}.")
    require(precision in PRECISIONS, f"An export's precision is {' or '.join(PRECISIONS)}.")
    _require_replaceable(out)
    sources, found = (
        images or made_up_images(loaded.card.preprocessing.size, MADE_UP_IMAGES),
        list[_Comparison](),
    )

    def write(draft: Path) -> None:
        draft.write_bytes(_graph(loaded, opset, precision).SerializeToString())
        skipped: dict[int, Skipped] = {}
        for each in _compared(loaded, Export(draft), loaded.reader.test_views(sources, skipped)):
            found.append(each)
            progress("checking", len(found) + len(skipped), len(sources))
        report_skipped(list(skipped.values()), len(sources), strict=False)
        if not np.isfinite(found).all():
            raise EverlearnError(NOT_FINITE)
        if precision == "int8":
            _require_agreement(found, made_up=not images)
        elif (worst := max(found).difference) > TOLERANCE:
            raise EverlearnError(
                f"In ONNX Runtime, this {loaded.card.method} model's scores differ from the "
                f"learner's by {worst:.2g}, so nothing was written. Try another --opset."
            )

    with locked(out):
        write_atomically(out, write)
    mean = _Comparison(*np.mean(found, axis=0).tolist())
    return ExportReport(
        version=loaded.version,
        bytes=out.stat().st_size,
        opset=opset,
        precision=precision,
        images=len(found),
        made_up=not images,
        largest_difference=max(found).difference,
        agreement=mean.same_label,
        unknown_agreement=mean.same_unknown,
    )


def _require_agreement(found: list[_Comparison], *, made_up: bool) -> None:
    mean = _Comparison(*np.mean(found, axis=0))
    if (
        (mean.near_tie if made_up else mean.same_label) < LEAST_AGREEMENT
        or mean.same_unknown < LEAST_UNKNOWN_AGREEMENT
        or mean.difference > MOST_MEAN_DIFFERENCE
    ):
        raise EverlearnError(
            f"In int8, this model gives the learner's label for {mean.same_label:.0%} of "
            f'{len(found)} {"made-up " * made_up}images and its "unknown" for '
            f"{mean.same_unknown:.0%}, and scores differ by {mean.difference:.2f} on average, so "
            "nothing was written. Export it in float32, or give --check more photos of your own."
        )


def _require_replaceable(out: Path) -> None:
    """An export can be made again from its model. Nothing else at its name can."""
    if holds_nothing(out):
        return
    with suppress(ValueError, OSError):
        if f"{PREFIX}format" in read_properties(out):
            return
    raise EverlearnError(
        f"{out} exists and is not a whole export of everlearn. Move it away, or name another file."
    )


def _graph(loaded: LoadedModel, opset: int, precision: str) -> onnx.ModelProto:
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
    head, images = loaded.method.classifier.head, card.preprocessing
    threshold = head.threshold if isinstance(head, StatisticsHead) else -math.inf
    metadata = Metadata(
        classes=card.classes,
        preprocessing=ExportPreprocessing(
            view=loaded.recipe.images.test,
            filter=loaded.recipe.images.test_filter,
            **vars(replace(images, region=loaded.reader.region)),
        ),
        threshold=threshold if math.isfinite(threshold) else None,
        method=card.method,
        backbone_sha256=card.backbone.sha256,
        precision=precision,
        version=card.version,
    )
    onnx.helper.set_model_props(graph, metadata.texts())
    return graph


def _compared(
    loaded: LoadedModel, exported: Export, views: Iterable[Pixels]
) -> Iterator[_Comparison]:
    for batch in chunks(views, BATCH):
        parts = loaded.method.classifier.answers(Plan(micro_batch=BATCH), batch)
        ours = Answers(*map(np.concatenate, zip(*parts, strict=True)))
        try:
            its = exported.run(batch)
            if set(map(len, its)) != {len(batch)}:
                raise ValueError("its batch has a fixed size")
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise EverlearnError(
                f"This {loaded.card.method} model does not run in ONNX Runtime "
                f"({cause_of(error)[:300]}), so nothing was written. Try another --opset."
            ) from error
        columns = _Comparison(
            difference=np.maximum(
                abs(its.scores - ours.scores).max(axis=1), abs(its.similarity - ours.similarity)
            ),
            same_label=its.label == ours.label,
            same_unknown=its.unknown == ours.unknown,
            near_tie=ours.scores[range(len(batch)), its.label]
            >= NEAR_TIE * ours.scores.max(axis=1),
        )
        yield from (_Comparison(*row) for row in np.transpose(columns).tolist())
