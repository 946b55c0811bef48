"""What a model tells of its classes and its tasks."""

import numpy as np
import pytest
from helpers.features import WIDTH, blank_model, last_id, teach

from everlearn.core.info import info_of
from everlearn.results import Suspect

RNG = np.random.default_rng(0)
CENTRES = dict(zip("abcde", RNG.normal(3, 1, (5, WIDTH)), strict=True))
CENTRES["twin"] = CENTRES["a"] + 0.02


def photos(name, count=20, seed=0):
    noise = np.random.default_rng([seed, *name.encode()]).normal(0, 0.3, (count, 1, WIDTH))
    return (CENTRES[name] + noise).astype(np.float32)


@pytest.fixture(scope="module")
def taught():
    model = blank_model()
    for name in "abc":
        model = teach(model, photos(name), name)
    return model


def test_only_classes_that_are_confused_are_rated_low(taught):
    model = teach(teach(taught, photos("twin"), "twin"), photos("d", 1), "d")
    info = info_of(model)
    assert info.class_accuracy.pop("d") is None
    assert {name for name, share in info.class_accuracy.items() if share < 0.9} == {"a", "twin"}
    assert 0.3 < info.class_accuracy["a"] < 0.7
    assert {(at.label, at.taken_for) for at in info.lookalikes} == {("a", "twin"), ("twin", "a")}


@pytest.mark.parametrize("count", [1, 5, 20, 40])
def test_a_task_of_another_class_is_named(taught, count):
    model = teach(taught, photos("b", count, seed=1), "a")
    assert info_of(model).suspects == [Suspect(last_id(model), "a", like="b")]


def test_a_slip_that_came_first_is_named_and_the_right_task_is_not(taught):
    slipped = teach(taught, photos("b", seed=1), "d")
    model = teach(slipped, photos("d"), "d")
    assert info_of(model).suspects == [Suspect(last_id(slipped), "d", like="b")]


@pytest.mark.parametrize("count", [1, 12, 20])
def test_a_task_of_an_unknown_thing_is_named(taught, count):
    model = teach(taught, photos("e", count), "a")
    assert info_of(model).suspects == [Suspect(last_id(model), "a", like=None)]


def test_both_are_named_if_the_older_of_two_things_has_fewer_photos(taught):
    older = teach(taught, photos("d", 8), "d")
    model = teach(older, photos("e"), "d")
    named = {(each.id, each.like) for each in info_of(model).suspects}
    assert named == {(last_id(older), None), (last_id(model), None)}


def test_more_photos_of_the_same_things_are_not(taught):
    model = taught
    for seed, count in enumerate([1, 1, 1, 3, 20], 1):
        for name in "abc":
            model = teach(model, photos(name, count, seed), name)
    assert info_of(model).suspects == []
