"""Taking back what was taught, on made-up features."""

import numpy as np
import pytest
from helpers.features import blank_model, draw, hash_of, last_id, merged, teach
from helpers.models import answering, same

from everlearn import EverlearnError
from everlearn.model import changes
from everlearn.model.file_format import read_model, write_model
from everlearn.model.records import task_records
from everlearn.stats.fitting import with_fitted_heads

FEATURES, LABELS = draw([12] * 5)
APPLE, PEAR, KIWI, LIME, PLUM = (FEATURES[label == LABELS] for label in range(5))
BASE = teach(
    blank_model(), np.vstack([APPLE, PEAR, KIWI]), np.repeat(["apple", "pear", "kiwi"], 12)
)
MISLED = teach(BASE, LIME, "apple")
SLIP = last_id(MISLED)


def forget(model, *names):
    return changes.forgotten(model, names, keep=None)


def assert_same_head(first, second):
    assert first.card.images == second.card.images
    assert first.card.classes == second.card.classes
    assert same(*(answering(with_fitted_heads(each).arrays) for each in (first, second)))


def test_unlearning_an_old_task_is_never_having_taught_it():
    later = teach(with_fitted_heads(MISLED), PLUM, "plum")
    assert_same_head(changes.unlearned(later, [SLIP]), teach(BASE, PLUM, "plum"))


@pytest.mark.parametrize("name", ["lime", "pear"])
def test_relabelling_is_having_taught_it_so(name):
    assert_same_head(changes.relabelled(MISLED, SLIP, name), teach(BASE, LIME, name))


def test_one_class_of_a_task_can_go_or_move_alone():
    both = teach(BASE, np.vstack([LIME, PLUM]), np.repeat(["apple", "plum"], 12))
    assert_same_head(changes.unlearned(both, [last_id(both)], "apple"), teach(BASE, PLUM, "plum"))
    moved = changes.relabelled(both, last_id(both), "lime", "apple")
    assert list(moved.card.images.values()) == [12] * 5
    assert task_records(moved)[-1].classes == {"lime": 12, "plum": 12}


def test_two_classes_that_a_task_swapped_can_be_swapped_back():
    swapped = teach(BASE, np.vstack([LIME, PLUM[:5]]), ["apple"] * 12 + ["pear"] * 5)
    half = changes.relabelled(swapped, last_id(swapped), "pear", "apple")
    mended = changes.relabelled(half, last_id(swapped), "apple", "pear")
    assert mended.card.images == {"apple": 17, "pear": 24, "kiwi": 12}


def test_purging_a_class_erases_all_of_it_and_nothing_else():
    plum = teach(changes.unlearned(MISLED, [SLIP]), PLUM, "plum")
    model = changes.purged(forget(changes.undone(plum), "kiwi"), classes=["kiwi"])
    assert changes.restored(model, [SLIP, last_id(plum)]).card.images["apple"] == 24
    model = changes.purged(forget(model, "apple"), classes=["apple"])
    assert [part.images for part in model.parts] == [12, 12]


def test_forgetting_leaves_no_trace_of_wrong_photos_in_a_good_folder():
    others = teach(blank_model(), np.vstack([PEAR, KIWI]), np.repeat(["pear", "kiwi"], 12))
    mixed = teach(others, np.vstack([APPLE, LIME]), "apple")
    assert_same_head(forget(mixed, "apple"), others)
    again = teach(changes.purged(forget(mixed, "apple")), APPLE, "apple")
    assert_same_head(again, teach(others, APPLE, "apple"))


@pytest.mark.parametrize(
    "take_back",
    [
        changes.undone,
        lambda model: changes.unlearned(model, [last_id(model)]),
        lambda model: forget(model, "lime"),
    ],
    ids=["undo", "unlearn", "forget"],
)
def test_a_task_can_be_restored_until_it_is_purged(take_back, tmp_path):
    model = teach(BASE, LIME, "lime")
    write_model(tmp_path / "model", teach(take_back(model), PLUM, "plum"))
    without = read_model(tmp_path / "model")
    for each in (without, merged(without, replacing=without)):
        restored = changes.restored(each, [last_id(model)])
        assert (restored.card.images["lime"], len(restored.card.images)) == (12, 5)
        assert changes.undone(restored).card.images == without.card.images

    purged = changes.purged(without)
    with pytest.raises(EverlearnError, match=r"purged|no task"):
        changes.restored(purged, [last_id(model)])
    for each in (purged, merged(purged, model), merged(model, merged(purged))):
        write_model(tmp_path / "model", with_fitted_heads(each))
        secrets = (
            b"lime",
            hash_of(LIME)[0].tobytes(),
            model.parts[-1].summaries["head"].mean.tobytes(),
        )
        assert not any(secret in (tmp_path / "model").read_bytes() for secret in secrets)
        assert each.card.images == without.card.images


def test_undo_goes_back_through_every_change_and_stops_at_a_merge():
    states = [merged(BASE)]
    states.append(teach(states[-1], LIME, "apple"))
    slip = last_id(states[-1])
    for change in (
        lambda model: changes.relabelled(model, slip, "lime"),
        lambda model: changes.renamed(model, "apple", "pear", merge=True),
        lambda model: changes.unlearned(model, [slip]),
        lambda model: forget(model, "kiwi"),
        lambda model: changes.restored(model, [slip]),
        lambda model: changes.renamed(model, "lime", "kiwi"),
    ):
        states.append(change(states[-1]))
    model = states.pop()
    for expected in reversed(states):
        model = changes.undone(model)
        assert model.card.version == expected.card.version
        assert_same_head(model, expected)
    with pytest.raises(EverlearnError, match="nothing to undo"):
        changes.undone(model)


def test_an_undone_task_is_restored_under_its_name_though_what_named_it_is_undone_too():
    second = teach(teach(BASE, LIME[:6], "lime"), LIME[6:], "lime")
    restored = changes.restored(changes.undone(changes.undone(second)), [last_id(second)])
    assert restored.card.images["lime"] == 6


def test_only_the_latest_undone_tasks_are_kept(monkeypatch):
    monkeypatch.setattr(changes, "MOST_UNDONE", 2)
    model = BASE
    for photo in LIME[:4]:
        model = changes.undone(teach(model, photo[None], "lime"))
    assert (len(model.card.undone), len(model.parts)) == (2, 3 + 2)


def test_teaching_an_undone_task_again_keeps_it_once():
    again = teach(changes.undone(MISLED), LIME, "apple")
    assert (again.card.version, again.card.undone, len(again.parts)) == (MISLED.card.version, [], 4)


def test_restoring_makes_no_twin_of_a_name():
    lime = teach(BASE, LIME, "lime")
    with pytest.raises(EverlearnError, match="another spelling"):
        changes.restored(teach(forget(lime, "lime"), PLUM, "Lime"), [last_id(lime)])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda: changes.unlearned(MISLED, ["2"]), "at least 4 characters"),
        (lambda: changes.unlearned(MISLED, ["none"]), "no task 'none'"),
        (lambda: changes.relabelled(BASE, last_id(BASE), "lime"), "Say with --label"),
        (lambda: changes.unlearned(MISLED, [2]), "id is a text"),
        (lambda: changes.unlearned(MISLED, []), "at least one"),
        (lambda: changes.unlearned(MISLED, [SLIP], "pear"), "taught 'apple', and not 'pear'"),
        (lambda: changes.unlearned(changes.unlearned(MISLED, [SLIP]), [SLIP]), "counts any more"),
        (lambda: changes.relabelled(MISLED, SLIP, "apple"), "already"),
        (lambda: changes.relabelled(MISLED, SLIP, "Pear"), "another spelling"),
        (lambda: changes.restored(MISLED, [SLIP]), "nothing to restore"),
    ],
)
def test_a_wrong_call_is_explained(change, said):
    with pytest.raises(EverlearnError, match=said):
        change()


def test_the_start_of_an_id_is_enough():
    assert changes.unlearned(MISLED, [SLIP[:4].upper()]).card.images == BASE.card.images
