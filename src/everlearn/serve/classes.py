"""The service's answers about a model's classes: `/classes`, `/spelling` and `/lookalikes`.

Their names are part of /openapi.json, and a docstring on one would become part of it too.
"""

from dataclasses import dataclass
from difflib import get_close_matches

from everlearn.core.advice import lookalikes_of
from everlearn.core.loaded_model import LoadedModel
from everlearn.model.history import TaskEntry
from everlearn.model.model import Model
from everlearn.names import new_name, spelling_key

# Lookalikes are sought for the newest classes only. For tens of thousands it would take minutes.
MOST_COMPARED = 1000
# A class is offered for a slip of typing if difflib finds the two names this alike.
NEAR_RATIO = 0.8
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
        near_keys = get_close_matches(key, by_key, MOST_NEAR, NEAR_RATIO)
        return cls(name, same=None, near=[by_key[near] for near in near_keys])


@dataclass(frozen=True)
class Lookalikes:
    version: str
    lookalikes: dict[str, str]
    """For each class that is often taken for another, that other."""

    @classmethod
    def of(cls, loaded: LoadedModel) -> "Lookalikes":
        newest = range(len(loaded.classes))[-MOST_COMPARED:]
        nearest = {each.label: each.taken_for for each in lookalikes_of(loaded, newest)}
        # A pair holds both ways, unless the other class has a lookalike of its own.
        reverse = {other: own for own, other in nearest.items()}
        return cls(loaded.version, reverse | nearest)
