"""Models of format 2 among today's changes and merges."""

import pytest
from helpers.models import assert_same_moments, moments_in, saved
from helpers.pictures import scenes
from helpers.stored import FORMAT_2, LIVES_2, load_format_2

from everlearn import EverlearnError, Learner
from everlearn.model.migration.merging import combination
from everlearn.model.tensor_file import read_checked, write_checked

MERGED = LIVES_2["merged"]["images"]


def without_copies(name, folder):
    """As a clone that was never merged, and has changed twice since."""
    metadata, arrays = read_checked(FORMAT_2 / f"{name}.safetensors")
    del metadata["everlearn.undo"], metadata["everlearn.base"]
    own = {at: array for at, array in arrays.items() if not at.startswith(("undo.", "base."))}
    write_checked(folder / name, metadata, own)
    return folder / name


def test_a_combination_takes_the_first_sets_that_serve():
    everything = dict.fromkeys("pab", 1)
    assert combination(["pa", "pb", "pa", "p", "a"], everything).tolist() == [1, 1, 0, -1, 0]
    assert combination(["pa", "pb"], everything) is None


def test_devices_in_mid_round_go_on_learning_and_then_merge(tmp_path):
    north, south, alone = map(load_format_2, ("north", "south", "merged"))
    for seed, device in enumerate((north, south, north)):
        for each in (device, alone):
            each.learn(*scenes([1, 8], 4, seed))
    north = Learner.load(saved(north, tmp_path / "north"))
    north.merge(saved(south, tmp_path / "south"))
    assert north.info().images == alone.info().images
    assert_same_moments(north, alone)
    north.merge([FORMAT_2 / "south.safetensors", FORMAT_2 / "merged.safetensors"])
    assert_same_moments(north, alone)


def test_a_past_that_cannot_be_worked_out_needs_a_base(tmp_path, run):
    paths = [without_copies(name, tmp_path) for name in ("north", "south")]
    status, _, noted = run("merge", tmp_path / "out", *paths)
    assert (status, "count twice. Give --base" in noted) == (1, True)
    assert run("merge", tmp_path / "out", *paths, "--base", FORMAT_2 / "north.safetensors")[0] == 0
    result = Learner.load(tmp_path / "out", backbone=FORMAT_2.parent / "dinov2")
    assert_same_moments(result, load_format_2("merged"))


@pytest.mark.parametrize("name", MERGED)
def test_a_class_that_is_purged_after_the_upgrade_stays_so_and_stops_no_merge(name):
    north = load_format_2("north")
    own = north.info().images.get(name, 0)
    north.forget([name] if own else [], purge=True)
    north.merge(FORMAT_2 / "south.safetensors")
    expected = MERGED | {name: MERGED[name] - own}
    assert north.info().images == {at: count for at, count in expected.items() if count}


def test_an_inherited_class_can_be_forgotten_and_restored_but_not_split():
    learner = load_format_2("merged")
    before, history = moments_in(learner), learner.info().history
    name = next(name for name in MERGED if sum(name in task.classes for task in history) > 1)
    ids = [task.id for task in history if name in task.classes]
    with pytest.raises(EverlearnError, match="earlier version"):
        learner.unlearn(ids[0], name)
    learner.forget(name)
    learner.restore(ids)
    assert moments_in(learner).means.tolist() == before.means.tolist()


def test_the_shared_scatter_goes_with_the_last_inherited_class():
    learner = load_format_2("auto-float32")
    old = learner.classes
    learner.learn(*scenes([8, 9], 4))
    learner.forget(old, purge=True)
    assert (moments_in(learner).images, learner._loaded.model.inherited) == (8, [])


def test_a_calibration_becomes_the_devices_own():
    learner = load_format_2("auto-calibrated")
    rate = learner.info().calibrated
    learner.merge(load_format_2("auto-float32"))
    assert 0 < rate == learner.info().calibrated


def test_a_scatter_that_no_features_have_is_refused(tmp_path):
    metadata, arrays = read_checked(FORMAT_2 / "merged.safetensors")
    write_checked(
        tmp_path / "model", metadata, arrays | {"head.scatter": arrays["head.scatter"][::-1] * -9e3}
    )
    with pytest.raises(EverlearnError, match=r"damaged.*scatter"):
        Learner.load(tmp_path / "model", backbone=FORMAT_2.parent / "dinov2")
