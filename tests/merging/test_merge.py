"""Merges against the textbook, on made-up features, so that hundreds of histories take seconds."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from everlearn import EverlearnError, Learner
from everlearn.merging.joining import renamed
from everlearn.merging.ledger import combination
from everlearn.merging.merge import MergeInput, merge
from everlearn.model.model import HASHES
from everlearn.stats.calibration import Calibration
from everlearn.stats.head import keep_classes, named_arrays, stored_head
from everlearn.stats.moments import Moments

WIDTH = 6
FACTS = {"epochs": 0, "seed": 0, "seconds": 0.0, "held_out_accuracy": None, "prompts": None}


@pytest.fixture(scope="module")
def blank(backbone):
    return widened(Learner(backbone, method="slda")._loaded.model, WIDTH)


def widened(model, width):
    arrays = named_arrays(Moments.zeros(classes=0, features=width), "head")
    return replace(model, arrays=arrays | named_arrays(Calibration(), "head"))


class World:
    """Teaches random features, and remembers each under a number that serves as its hash."""

    def __init__(self, seed):
        self.rng, self.features = np.random.default_rng(seed), []

    def teach(self, model, *names, count=4):
        classes = list(dict.fromkeys([*model.card.classes, *names]))
        known, width = len(model.card.classes), len(model.arrays["head.scatter"])
        moments, calibration = stored_head(model.arrays, "head", classes=known, features=width)
        labels = np.repeat([classes.index(name) for name in names], count)
        centres = np.repeat(self.rng.normal(3, 2, (len(names), width)), count, axis=0)
        features = self.rng.normal(centres).astype(np.float32)
        numbers = (len(self.features) + np.arange(len(labels))) * 7919 << 20
        self.features += list(features)
        moments = moments.grown(len(classes) - known).added(features[:, None], labels)
        arrays = named_arrays(moments, "head")
        arrays |= named_arrays(calibration.grown(len(classes) - known), "head")
        np.add.at(arrays["head.distances"], (labels, 7), 1)
        arrays[HASHES] = np.vstack([model.hashes, np.column_stack([labels, numbers, numbers])])
        return model.taught(model.card, arrays, dict.fromkeys(names, count), **FACTS)

    def images_of(self, model):
        found = defaultdict(set)
        for label, number, _ in model.hashes.tolist():
            found[model.card.classes[label]].add((number >> 20) // 7919)
        return found

    def check(self, model, *, whole_scatter=True):
        """That its statistics are those of the images that it says it has."""
        scatter, images = np.zeros(model.arrays["head.scatter"].shape), self.images_of(model)
        assert {name: len(own) for name, own in images.items()} == model.card.images
        for row, name in enumerate(model.card.classes):
            own = np.array([self.features[at] for at in images[name]], float)
            assert model.arrays["head.counts"][row] == pytest.approx(len(own))
            assert model.arrays["head.distances"][row].sum() == pytest.approx(len(own))
            assert model.arrays["head.means"][row] == pytest.approx(own.mean(axis=0), abs=2e-4)
            scatter += (own - own.mean(axis=0)).T @ (own - own.mean(axis=0))
        extra = model.arrays["head.scatter"] - scatter
        if whole_scatter:
            assert np.abs(extra).max() <= 1e-4 * scatter.max()
            assert model.arrays["head.images"] == pytest.approx(len(model.hashes))
        else:  # forgotten images leave some spread behind, and no variance is negative
            assert extra.trace() >= -1e-4 * scatter.trace()
            variances = np.linalg.eigvalsh(model.arrays["head.scatter"])
            assert variances.min() >= -2e-3 * variances.mean()


def merged(*models, bases=()):
    def sources(some):
        return [MergeInput(f"m{at}", lambda each=each: each) for at, each in enumerate(some)]

    return merge(sources(models), sources(bases))


def forget(model, *names, purge=False):
    return model.without(names, lambda kept: keep_classes(model.arrays, kept), purge=purge)


def test_a_combination_takes_the_first_vectors_that_serve():
    a, b, past, other = np.array([[1, 1, 0], [1, 0, 1], [1, 0, 0], [0, 1, 0]], bool)
    assert combination([a, b, a, past, other], np.ones(3)).tolist() == [1, 1, 0, -1, 0]
    assert combination([a, b], np.ones(3)) is None


def test_the_order_of_the_models_changes_no_bit(blank):
    world = World(0)
    models = [world.teach(blank, *names) for names in ("ab", "bc", "cad")]
    first, second = merged(*models), merged(*models[::-1], models[1])
    world.check(first)
    assert first.card.images == {"a": 8, "b": 8, "c": 8, "d": 4}
    assert (first.card.version, first.card.classes) == (second.card.version, list("abcd"))
    assert all(np.array_equal(first.arrays[at], second.arrays[at]) for at in first.arrays)


def test_a_past_that_cannot_be_worked_out_is_refused(blank):
    world = World(0)
    early = world.teach(blank, "a")
    past = world.teach(early, "a", "b")
    first, second = (world.teach(world.teach(past, "a"), name) for name in "cd")
    with pytest.raises(EverlearnError, match=r"share 2 task.*count twice.*--base"):
        merged(first, second)
    for wrong in (replace(early, undo=None), world.teach(blank, "z")):
        with pytest.raises(EverlearnError, match="--base once more"):
            merged(first, second, bases=[wrong])
    world.check(result := merged(first, second, bases=[past]))
    assert result.card.images == {"a": 16, "b": 4, "c": 4, "d": 4}


def test_after_one_merge_no_base_is_needed_even_by_a_device_that_missed_rounds(blank):
    world = World(0)
    fleet = late = merged(world.teach(blank, "a"), world.teach(blank, "b"))
    for _ in range(3):
        late = world.teach(world.teach(late, "a", "c"), "b")
        fleet = merged(*(world.teach(world.teach(fleet, "a"), "c") for _ in range(2)))
    world.check(result := merged(fleet, late))
    assert len(result.hashes) == len(world.features)
    assert (result.undo, result.base) == (None, None)


def test_a_model_that_has_it_all_keeps_its_version(blank):
    world = World(0)
    own = world.teach(blank, "a")
    fleet = merged(own, world.teach(blank, "b"))
    assert merged(own, fleet).card == merged(fleet).card == fleet.card


def test_a_rename_reaches_what_others_taught_meanwhile_and_the_later_wins(blank, caplog):
    world = World(0)
    past = merged(world.teach(blank, "a", "b"))
    first, taught = world.teach(past.renamed("a", "x"), "a"), world.teach(past, "a")
    world.check(result := merged(first, taught))
    assert result.card.images == {"x": 8, "b": 4, "a": 4}
    assert "renames 'a' to 'x'" in caplog.text
    assert merged(past.renamed("a", "y"), first, taught).card.classes == ["y", "b", "a"]


def test_a_forgotten_class_stays_forgotten_and_says_so(blank, caplog):
    world = World(0)
    past = merged(world.teach(blank, "a", "b"))
    result = merged(forget(past, "a"), world.teach(past, "b"))
    assert (result.card.images, "forgets 'a'" in caplog.text) == ({"b": 8}, True)
    assert merged(result, past).card.classes == ["b"]


@pytest.mark.parametrize("purge", [False, True])
def test_a_forgotten_class_comes_back_only_with_newer_images_and_says_so(blank, caplog, purge):
    world = World(0)
    past = merged(world.teach(blank, "a", "b"))
    result = merged(forget(past, "a", purge=purge), world.teach(past, "a", count=3))
    world.check(result, whole_scatter=False)
    assert world.images_of(result)["a"] == {8, 9, 10}
    assert "'a' was forgotten on one model and is back" in caplog.text


def test_a_device_that_takes_a_merge_hears_what_it_does_to_its_classes(blank, caplog):
    world = World(0)
    past = merged(world.teach(blank, "a", "b", "c", "d"))
    own = forget(past, "a")
    other = renamed(forget(world.teach(past, "a"), "d"), "b", "c", merge=True)
    fleet = merged(own, other)
    caplog.clear()
    merge([MergeInput("incoming", lambda: fleet)], replacing=MergeInput("own", lambda: own))
    for told in ("'a' was forgotten", "joins 'b', 'c' as 'c'", "forgets 'd'"):
        assert told in caplog.text
    merged(forget(past, "b"), other)
    assert "leaves out images of 'c'" in caplog.text


def test_a_purged_name_stays_out_of_the_history(blank):
    world = World(0)
    forgotten = forget(world.teach(blank, "secret", "b").renamed("secret", "hidden"), "hidden")
    other = world.teach(forgotten, "c")
    for models in ([forgotten.purged(), other], [other, forgotten.purged()]):
        text = repr(merged(*models).card)
        assert ("secret" in text, "hidden" in text) == (False, False)


def test_twins_are_refused(blank):
    world = World(0)
    with pytest.raises(EverlearnError, match=r"another spelling.*everlearn rename"):
        merged(world.teach(blank, "Oat milk"), world.teach(blank, "oat-milk"))


def test_joining_two_classes_is_teaching_them_as_one(blank):
    world = World(0)
    model = world.teach(world.teach(blank, "mlik", "b", "milk"), "mlik")
    world.check(joined := renamed(model, "mlik", "milk", merge=True))
    assert list(joined.card.images.items()) == [("b", 4), ("milk", 12)]
    assert [task.classes for task in joined.info().history] == [{"milk": 8, "b": 4}, {"milk": 4}]
    assert joined.undone().card == model.card


@pytest.mark.parametrize(
    ("seed", "forgets", "width"),
    [
        *product(range(40), [False, True], [WIDTH]),
        # With more features than images, these leave negative variance unless it is taken out.
        *product([24, 27, 30, 123], [True], [300]),
    ],
)
def test_any_life_of_a_fleet_counts_each_image_once(blank, seed, forgets, width):
    """Devices teach, rename, join, forget and undo, and miss either half of a round."""
    world, gone, blank = World(seed), set(), widened(blank, width)
    rng, devices, fleet, last = world.rng, [blank] * 4, blank, {}
    for _ in range(6):
        for at in rng.integers(4, size=8):
            model, kind = devices[at], rng.choice(["teach"] * 4 + ["rename", "undo", "forget"])
            names = rng.choice(list("abcde"), 2, replace=False).tolist()
            if kind == "rename" and names[0] in model.card.classes:
                model = renamed(model, *names, merge=names[1] in model.card.classes)
            elif kind == "undo":
                model = world.teach(model, *names).undone()
                del world.features[-8:]
            elif kind == "forget" and forgets and names[0] in model.card.classes:
                gone |= world.images_of(model)[names[0]]
                model = forget(model, names[0])
            else:
                model = world.teach(model, *names)
            devices[at] = model
        heard = [at for at in range(4) if rng.random() < 0.8]
        fleet = merged(fleet, *(devices[at] for at in heard), bases=list(last.values()))
        world.check(fleet, whole_scatter=not forgets)
        last |= {at: devices[at] for at in heard}
        devices = [
            fleet if at in heard and rng.random() < 0.8 else own for at, own in enumerate(devices)
        ]
    fleet = merged(fleet, *devices, bases=list(last.values()))
    world.check(fleet, whole_scatter=not forgets)
    held = Counter(image for images in world.images_of(fleet).values() for image in images)
    assert held == Counter(set(range(len(world.features))) - gone)
