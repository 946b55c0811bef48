"""What the service tells of a model's classes."""

from dataclasses import dataclass
from difflib import get_close_matches

from everlearn.core.loaded_model import LoadedModel
from everlearn.model.history import TaskEntry
from everlearn.model.model import Model
from everlearn.names import new_name, spelling_key

# Each is compared with every class, which for tens of thousands would take minutes.
MOST_COMPARED = 1000
NEAR = 0.8


@dataclass(frozen=True)
class Known:
    version: str
    classes: list[str]
    images: dict[str, int]
    """How many each class was taught."""
    undo: str | None
    """What `/undo` would take back."""
    undo_images: dict[str, int]
    """If that is a task, the images of each class that would go."""

    @classmethod
    def of(cls, model: Model) -> "Known":
        card, change, taught = model.card, model.last_change, {}
        if model.undo and model.undo.card(card).tasks < card.tasks:
            task = card.history[-1]
            assert isinstance(task, TaskEntry)
            pairs = zip(card.classes, card.origins, strict=True)
            taught = {
                name: task.images[key] for name, at in pairs if (key := at.keys[0]) in task.images
            }
        return cls(card.version, card.classes, card.images, change, taught)


@dataclass(frozen=True)
class Spelling:
    name: str
    """As it would be stored."""
    same: str | None
    """The class that has this name, or another spelling of it."""
    near: list[str]
    """Otherwise, the classes that it may be a slip for, nearest first."""

    @classmethod
    def of(cls, typed: str, classes: list[str]) -> "Spelling":
        if (name := new_name(typed)) in classes:
            return cls(name, name, [])
        gists = {spelling_key(each): each for each in classes}
        if same := gists.get(spelling_key(name)):
            return cls(name, same, [])
        return cls(
            name, None, [gists[at] for at in get_close_matches(spelling_key(name), gists, 3, NEAR)]
        )


@dataclass(frozen=True)
class Lookalikes:
    version: str
    lookalikes: dict[str, str]
    """For each class that lies very near another, that other."""

    @classmethod
    def of(cls, loaded: LoadedModel) -> "Lookalikes":
        classes, found = loaded.classes, {}
        for classifier in list(loaded.method.calibrated.values())[:1]:
            pairs = classifier.head.lookalikes(range(len(classes))[-MOST_COMPARED:])
            found = {classes[own]: classes[other] for own, other in pairs}
        return cls(loaded.version, {other: own for own, other in found.items()} | found)
