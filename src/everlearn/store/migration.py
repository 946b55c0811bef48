"""From a model file of format 1 to today's. Its values are written out, as today's may change."""

from dataclasses import replace
from typing import Any

import numpy as np

from everlearn.card import Card
from everlearn.model import Arrays, Model, Undo

DEFAULT_TRIAL = {
    "prompts": "shared",
    "prompts.length": 32,
    "prompts.blocks": 5,
    "prompts.later_share": 0,
    "tokens": "uniform",
    "tokens.drop": 0.6,
    "head": "statistics",
}
# While it had `fallback.*`, its `head.*` was the head under the prompts.
TRIAL_NAMES = {"fallback": "head", "head": "trial.head", "prompts": "trial"}


def card_from_format_1(card: dict[str, Any]) -> dict[str, Any]:
    depth, joined = card["backbone"]["depth"], card["settings"].get("head.features") == "joined"
    pools = [
        {"after": at * depth // 3, "statistic": "mean", "length": 2} for at in (1, 2) if joined
    ]
    # The file does not say whether it was taught 16-bit images, so it reads them as it did.
    settings = card["settings"] | {"images.range": "per-image"}
    return card | {"pools": pools, "precision": "float32", "settings": settings}


def model_from_format_1(model: Model) -> Model:
    """Raises ValueError if its undo copy does not fit it."""
    card, arrays = _migrated(model.card, model.arrays)
    if model.undo is None:
        return Model(card, arrays)
    record = model.undo.record
    earlier, before = _migrated(record.card, model.undo.arrays(model.arrays))
    return Model(card, arrays, Undo.of(record.change, earlier, before=before, after=arrays))


def _migrated(card: Card, arrays: Arrays) -> tuple[Card, Arrays]:
    settings = card.settings
    for head in ("head", "fallback"):
        if f"{head}.calibration.similarities" in arrays:
            arrays = _with_calibration(dict(arrays), head)
    if settings.get("prompts") != "shared":
        return card, arrays
    if settings.get("head") != "statistics":
        return card, {name: array for name, array in arrays.items() if name != "prompts.lead"}
    if "fallback.scatter" in arrays:
        parts = ((*name.partition("."), array) for name, array in arrays.items())
        arrays = {TRIAL_NAMES.get(at, at) + dot + rest: array for at, dot, rest, array in parts}
    if not card.history or "trial.prefixes" not in arrays:  # before its trial, or after it
        arrays = {name: array for name, array in arrays.items() if name.startswith("head.")}
    # With nothing learned, a model with that release's defaults takes today's, which need no torch.
    if not card.history and card.method == "auto" and DEFAULT_TRIAL.items() <= settings.items():
        settings = {name: at for name, at in settings.items() if not name.startswith("prompts.")}
        card = replace(card, settings=settings | {"prompts": "none"})
    return card, arrays


def _with_calibration(arrays: dict[str, Any], head: str) -> Arrays:
    """Its one histogram of cosines, over 0 to 1, becomes the threshold that it stood for."""
    counts, losses, rate = (
        arrays.pop(f"{head}.calibration.{name}")
        for name in ("similarities", "losses", "unknown_rate")
    )
    below, least_cosine = counts.cumsum(dtype=np.float64).astype(np.float32), -1.0
    if seen := float(below[-1]):
        rank = float(rate) * (seen + 1)
        edge = int((below < np.float32(min(max(rank, 1), seen))).sum()) / len(counts)
        least_cosine = edge * min(rank, 1)
    return arrays | {
        f"{head}.distances": np.zeros((len(arrays[f"{head}.counts"]), 64), np.float32),
        f"{head}.losses": losses,
        f"{head}.unknown_rate": rate,
        f"{head}.field_limit": np.zeros((), np.float32),
        f"{head}.least_cosine": np.array(least_cosine, np.float32),
    }
