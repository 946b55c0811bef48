"""From a model file of format 1 to format 2, whose cards are both read as plain JSON."""

from datetime import datetime
from typing import Any

import numpy as np

from everlearn.model.arrays import Arrays, digest_of
from everlearn.model.history import version_of
from everlearn.model.migration.format_2 import Json, OldState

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


def state_from_format_1(state: OldState) -> OldState:
    """Format 1 recorded tasks alone, so a version must come from the state itself."""
    card, arrays = _migrated(_card(state.card), state.arrays)
    version = version_of(card["settings"], card["classes"], card["history"], digest_of(arrays))
    return OldState(card | {"version": version}, arrays)


def _card(card: Json) -> Json:
    depth, joined = card["backbone"]["depth"], card["settings"].get("head.features") == "joined"
    pools = [
        {"after": at * depth // 3, "statistic": "mean", "length": 2} for at in (1, 2) if joined
    ]
    # The file does not say whether it was taught 16-bit images, so it reads them as it did.
    settings = card["settings"] | {"images.range": "per-image", "training.head_rate": 0}
    return card | {"pools": pools, "precision": "float32", "settings": settings} | _past(card)


def _past(card: Json) -> Json:
    """Copies of a model get the same keys and versions, so a merge can tell what they share."""
    history, origins, clock = [], dict[str, Any](), 0
    for task in card["history"]:
        version, images = version_of(task["time"], task["seconds"], task["seed"]), {}
        clock = max(clock + 1, int(datetime.fromisoformat(task["time"]).timestamp() * 1e6))
        for name, count in task["classes"].items():
            origin = origins.setdefault(name, {"keys": [version_of(version, name)], "images": 0})
            origin["images"] += count
            images[origin["keys"][0]] = count
        history.append(
            task | {"kind": "task", "version": version, "clock": clock, "images": images}
        )
    return {"history": history, "origins": [origins[name] for name in card["classes"]]}


def _migrated(card: Json, arrays: Arrays) -> tuple[Json, Arrays]:
    settings, is_new = card["settings"], not card["history"]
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
    if is_new or "trial.prefixes" not in arrays:  # before its trial, or after it
        arrays = {name: array for name, array in arrays.items() if name.startswith("head.")}
    # With nothing learned, a model with that release's defaults takes today's, which need no torch.
    if is_new and card["method"] == "auto" and DEFAULT_TRIAL.items() <= settings.items():
        settings = {name: at for name, at in settings.items() if not name.startswith("prompts.")}
        card = card | {"settings": settings | {"prompts": "none"}}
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
