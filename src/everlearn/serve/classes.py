"""The service's answers about a model's classes: their names, and how well it knows them.

Their names are part of /openapi.json, and a docstring on one would become part of it too.
"""

from dataclasses import dataclass

from rapidfuzz import process
from rapidfuzz.distance import OSA

from everlearn.core.advice import estimates_of
from everlearn.core.loaded_model import LoadedModel
from everlearn.model.history import TaskEntry
from everlearn.model.model import Model
from everlearn.names import new_name, spelling_key
from everlearn.stats.assessment import LOOKALIKE_SHARE

# Accuracy is estimated for the newest classes only. For tens of thousands it would take minutes.
MOST_COMPARED = 1000
# A name may have one slip of typing for about this many letters. Swapping two letters is one slip.
LETTERS_A_SLIP = 4
MOST_NEAR = 3


@dataclass(frozen=True)
class Known:
    version: str
    classes: list[str]
    images: dict[str, int]
    """How many images each class was taught."""
    undo: str | None
    """What `/undo` would take back."""
    undo_images: dict[str, int]
    """If that is a task, the images of each class that would go."""

    @classmethod
    def of(cls, model: Model) -> "Known":
        card = model.card
        return cls(card.version, card.classes, card.images, model.last_change, _undo_images(model))


def _undo_images(model: Model) -> dict[str, int]:
    if not (model.last_change and isinstance(task := model.card.history[-1], TaskEntry)):
        return {}
    return {str(model.assignment.names[key]): count for key, count in task.images.items()}


@dataclass(frozen=True)
class Spelling:
    name: str
    """The typed name as it would be stored."""
    same: str | None
    """The class that has this name, or another spelling of it."""
    near: list[str]
    """Otherwise, the classes that it may be a slip for, nearest first."""

    @classmethod
    def of(cls, typed: str, classes: list[str]) -> "Spelling":
        name = new_name(typed)
        if name in classes:
            return cls(name, same=name, near=[])
        key = spelling_key(name)
        by_key = {spelling_key(known): known for known in classes}
        if same := by_key.get(key):
            return cls(name, same=same, near=[])
        slips = (len(key) + 1) // LETTERS_A_SLIP
        near = process.extract(
            key, list(by_key), scorer=OSA.distance, limit=MOST_NEAR, score_cutoff=slips
        )
        return cls(name, same=None, near=[by_key[each] for each, _, _ in near])


@dataclass(frozen=True)
class ClassAccuracy:
    accuracy: float
    taken_for: str
    share: float
    """How often it is taken for that class."""


@dataclass(frozen=True)
class Accuracy:
    version: str
    classes: dict[str, ClassAccuracy]
    """Estimates for photos from another day, where anything could be held out."""

    @classmethod
    def of(cls, loaded: LoadedModel) -> "Accuracy":
        names = loaded.classes
        found = estimates_of(loaded, range(len(names))[-MOST_COMPARED:])
        classes = {
            names[at.label]: ClassAccuracy(
                round(at.accuracy, 4), names[at.rival], round(at.share, 4)
            )
            for at in found
        }
        return cls(loaded.version, classes)


@dataclass(frozen=True)
class Lookalikes:
    version: str
    lookalikes: dict[str, str]
    """For each class that is often taken for another, that other."""

    @classmethod
    def of(cls, estimated: Accuracy) -> "Lookalikes":
        found = estimated.classes.items()
        nearest = {name: each.taken_for for name, each in found if each.share >= LOOKALIKE_SHARE}
        # A pair holds both ways, unless the other class has a lookalike of its own.
        reverse = {other: own for own, other in nearest.items()}
        return cls(estimated.version, reverse | nearest)
