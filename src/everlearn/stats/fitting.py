"""Working out a model's statistics heads from its parts.

That takes up to seconds, so the result is kept among the model's arrays, under a hash of the parts.
"""

import hashlib
from dataclasses import fields, replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from everlearn.errors import NOT_FINITE, EverlearnError
from everlearn.model.arrays import (
    FITTED,
    HEAD,
    Arrays,
    is_finite,
    require_array,
    without,
)
from everlearn.model.model import Model
from everlearn.model.trial import TRIAL_HEAD, head_names
from everlearn.recipes.parts import Statistics
from everlearn.stats.evidence import Evidence
from everlearn.stats.head import Discriminant, HeadDesign, StatisticsHead, Tuning
from everlearn.stats.place_head import PlaceHead, fitted_places
from everlearn.stats.tuning import tuned

FINGERPRINT = f"{FITTED}fingerprint"


def with_fitted_heads(model: Model) -> Model:
    """The same model, with its cache up to date. Raises ValueError if its parts allow no head."""
    if not (model.card.has_statistics and model.card.images):
        return model.with_arrays(without(model.arrays, FITTED))
    fingerprint = _fingerprint(model)
    if np.array_equal(model.arrays.get(FINGERPRINT, ()), fingerprint):
        return model
    arrays = without(model.arrays, FITTED) | {FINGERPRINT: fingerprint}
    for name in head_names(model):
        design = _design_of(model, name)
        evidence = Evidence(model, name, design.count)
        try:
            head = design.fitted(evidence.moments())
            places = fitted_places(evidence.places, head.discriminant.means)
            head = tuned(replace(head, places=places), evidence)
        except np.linalg.LinAlgError:
            raise ValueError("its scatter is not that of any features") from None
        arrays |= _arrays_of(head, name)
    if not all(is_finite(array) for name, array in arrays.items() if name.startswith(FITTED)):
        raise EverlearnError(NOT_FINITE)
    return model.with_arrays(arrays)


def as_read(model: Model) -> Model:
    """A model from a file. Its cache was up to date when it was written, if it has one."""
    return model if FINGERPRINT in model.arrays else with_fitted_heads(model)


def head_in(model: Model, name: str, design: HeadDesign | None = None) -> StatisticsHead:
    """From the cache. Raises ValueError or KeyError unless that has the shapes of such a head."""
    design = design or _design_of(model, name)
    if not (classes := len(model.card.images)):
        return design.blank(classes=0)
    features = design.count
    shapes: dict[str, tuple[int, ...]] = {
        "means": (classes, features),
        "whitening": (features, features),
    }
    shapes |= dict.fromkeys(("counts", "typical", "limits"), (classes,))
    values: dict[str, Any] = {}
    for field in (*Discriminant._fields, *Tuning._fields):
        array = require_array(model.arrays, f"{FITTED}{name}.{field}", shapes.get(field, ()))
        values[field] = array if array.ndim else float(array)
    discriminant = Discriminant._make(map(values.get, Discriminant._fields))
    tuning = Tuning._make(map(values.get, Tuning._fields))
    calibration = model.card.calibration.heads.get(name) if model.card.calibration else None
    places = _places_in(model.arrays, f"{FITTED}{name}.places.", classes, design.width)
    return StatisticsHead(design, discriminant, tuning, calibration, places)


def _places_in(arrays: Arrays, prefix: str, classes: int, width: int) -> PlaceHead | None:
    if f"{prefix}looks" not in arrays:
        return None
    count, looks, places, _ = arrays[f"{prefix}looks"].shape
    shapes = {
        "classes": (count, classes),
        "looks": (count, looks, places, width),
        "compared": (count, looks),
        "nuisance": (width, *arrays[f"{prefix}nuisance"].shape[-1:]),
        "precisions": (places,),
        "usual_change": (count,),
        "weights": (count, count, places),
        "trust": (count, count),
    }
    types = ("float16", "float32")
    return PlaceHead(**{at: require_array(arrays, prefix + at, shapes[at], types) for at in shapes})


def _design_of(model: Model, name: str) -> HeadDesign:
    """Without the backbone, its width is told by the parts."""
    stored = model.card.settings.items()
    own = {name.removeprefix("head."): each for name, each in stored if name.startswith("head.")}
    settings = msgspec.convert(own, Statistics)
    pools = model.card.pools if settings.features == "joined" else ()
    width = len(model.counted[0][1].summaries[HEAD].mean) // (1 + len(pools))
    return HeadDesign(settings, pools, width, is_prompted=name == TRIAL_HEAD)


def _arrays_of(head: StatisticsHead, name: str) -> Arrays:
    values = head.discriminant._asdict() | head.tuning._asdict()
    values["whitening"] = np.ascontiguousarray(np.triu(values["whitening"]))  # as a file gives it
    arrays = {at: np.asarray(each, np.float32) for at, each in values.items()}
    if head.places:
        arrays |= {f"places.{at.name}": getattr(head.places, at.name) for at in fields(head.places)}
    return {f"{FITTED}{name}.{at}": each for at, each in arrays.items()}


def _fingerprint(model: Model) -> NDArray[np.uint8]:
    parts = [
        (label, part.cells[0], part.images, [len(each.rows) for each in part.summaries.values()])
        for label, part in model.counted
    ]
    with_places = sorted(part.cells[0] for _, part in model.counted if part.places)
    facts = msgspec.json.encode((sorted(head_names(model)), sorted(parts), with_places))
    return np.frombuffer(hashlib.sha256(facts).digest(), np.uint8)
