"""Exporting a model. The file takes its place only once ONNX Runtime agrees with the learner."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from PIL import Image

from everlearn.errors import NOT_FINITE, EverlearnError, cause_of, require
from everlearn.export.graph import traced
from everlearn.export.metadata import PREFIX, Metadata, Preprocessing
from everlearn.export.session import Session
from everlearn.heads.statistics import StatisticsHead
from everlearn.images.checking import report_skipped
from everlearn.images.sources import Pixels, Source
from everlearn.keyed import Key
from everlearn.model import Model
from everlearn.results import OnProgress, Skipped
from everlearn.store.atomic import holds_nothing, locked, write_atomically
from everlearn.streams import chunks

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


def export(
    model: Model,
    out: Path,
    opset: int,
    precision: str,
    images: Sequence[Source],
    progress: OnProgress,
) -> ExportReport:
    """The model must be on the CPU, in float32."""
    require(opset in OPSETS, f"The opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset}.")
    require(precision in PRECISIONS, f"An export's precision is {' or '.join(PRECISIONS)}.")
    _require_replaceable(out)
    graph = _graph(model, opset, precision)
    sources, found = images or _made_up(model.card.preprocessing.size), list[list[float]]()

    def write(draft: Path) -> None:
        draft.write_bytes(graph.SerializeToString())
        skipped: dict[int, Skipped] = {}
        for row in _compared(model, Session(draft), model.reader.test_views(sources, skipped)):
            found.append(row)
            progress("checking", len(found) + len(skipped), len(sources))
        report_skipped(list(skipped.values()), len(sources), strict=False)
        if not np.isfinite(found).all():
            raise EverlearnError(NOT_FINITE)
        if precision == "int8":
            _require_agreement(found, made_up=not images)
        elif (worst := max(row[0] for row in found)) > TOLERANCE:
            raise EverlearnError(
                f"In ONNX Runtime, this {model.card.method} model's scores differ from the "
                f"learner's by {worst:.2g}, so nothing was written. Try another --opset."
            )

    with locked(out):
        write_atomically(out, write)
    differences, labels, unknowns, _ = np.transpose(found)
    return ExportReport(
        *(out.stat().st_size, opset, precision, len(found), not images),
        *(float(differences.max()), float(labels.mean()), float(unknowns.mean())),
    )


def _require_agreement(found: list[list[float]], *, made_up: bool) -> None:
    difference, labels, unknowns, nearly = np.mean(found, axis=0)
    if (
        (nearly if made_up else labels) < LEAST_AGREEMENT
        or unknowns < LEAST_UNKNOWN_AGREEMENT
        or difference > MOST_MEAN_DIFFERENCE
    ):
        raise EverlearnError(
            f"In int8, this model gives the learner's label for {labels:.0%} of {len(found)} "
            f'{"made-up " * made_up}images and its "unknown" for {unknowns:.0%}, and scores differ '
            f"by {difference:.2f} on average, so nothing was written. Export it in float32, or "
            "give --check more photos of your own."
        )


def _require_replaceable(out: Path) -> None:
    """An export can be made again from its model. Nothing else at its name can."""
    if holds_nothing(out):
        return
    with suppress(DecodeError, OSError):
        properties = onnx.load_from_string(out.read_bytes()).metadata_props
        if any(each.key == f"{PREFIX}format" for each in properties):
            return
    raise EverlearnError(
        f"{out} exists and is not a whole export of everlearn. Move it away, or name another file."
    )


def _graph(model: Model, opset: int, precision: str) -> onnx.ModelProto:
    card, network = model.card, model.classifier.network
    if not card.classes:
        raise EverlearnError("This model knows no classes yet. Teach it before exporting it.")
    if network.other is not None:
        raise EverlearnError(
            f"This {card.method} model cannot be exported, as it takes its queries from another "
            f"network, {model.recipe.query}. Make one with prompts.query=backbone."
        )
    try:
        graph = traced(model.classifier, len(card.classes), opset, int8=precision == "int8")
    except (RuntimeError, ValueError, TypeError) as error:
        raise EverlearnError(
            f"This {card.method} model cannot be expressed in ONNX at opset {opset}: "
            f"{cause_of(error)[:300]}. Try another --opset, or another method."
        ) from error
    head, images = network.answering, card.preprocessing
    threshold = head.calibration.threshold() if isinstance(head, StatisticsHead) else -math.inf
    metadata = Metadata(
        card.classes,
        Preprocessing(images.size, model.recipe.images.test, images.mean, images.std, images.range),
        threshold if math.isfinite(threshold) else None,
        *(card.method, card.backbone.sha256, precision),
    )
    onnx.helper.set_model_props(graph, metadata.texts())
    return graph


def _made_up(size: int) -> list[Source]:
    """With shapes of several sizes and some grain, so that no two patches are alike."""
    rng, images = Key(0, 0).rng("export"), list[Source]()
    for number in range(MADE_UP_IMAGES):
        coarse = Image.fromarray(
            rng.integers(256, size=(number + 2, number + 2, 3), dtype=np.uint8)
        )
        grainy = rng.normal(np.asarray(coarse.resize((size, size))), 12)
        images.append(grainy.clip(0, 255).astype(np.uint8))
    return images


def _compared(model: Model, exported: Session, views: Iterable[Pixels]) -> Iterable[list[float]]:
    """For each image: the largest difference, and whether label, "unknown" or a near tie agree."""
    classifier, network = model.classifier, model.classifier.network
    for batch in chunks(views, BATCH):
        with torch.no_grad():
            features = network.answering_features(classifier.vit, classifier.pixels(batch))
            ours = [each.numpy() for each in network.answering.answer(features)]
        try:
            label, scores, similarity, unknown = exported.outputs(batch)
            if {len(label), len(scores), len(similarity), len(unknown)} != {len(batch)}:
                raise ValueError("its batch has a fixed size")
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise EverlearnError(
                f"This {model.card.method} model does not run in ONNX Runtime "
                f"({cause_of(error)[:300]}), so nothing was written. Try another --opset."
            ) from error
        differences = np.maximum(abs(scores - ours[1]).max(axis=1), abs(similarity - ours[2]))
        nearly = ours[1][range(len(batch)), label] >= NEAR_TIE * ours[1].max(axis=1)
        yield from np.transpose(
            [differences, label == ours[0], unknown == ours[3], nearly]
        ).tolist()
