"""The head for a fixed camera, on made-up places."""

import numpy as np
import pytest
from helpers.features import assert_close, noise_of
from helpers.yard import PLACES, made_up_frames, places_of

from everlearn.model.places import MOST_CLASSES
from everlearn.stats.place_head import fitted_places

STATES = [(), (3,), (8, 9, 12, 13)]


def alike(classes):
    """The means of classes that whole frames do not tell apart."""
    return np.ones((classes, 384), np.float32)


def taught(changed, **options):
    return places_of(made_up_frames(5, changed=changed, **options))


def head_of(*classes):
    return fitted_places(dict(enumerate(classes)), alike(len(classes)))


def labels(head, frames, logits=None):
    logits = (
        np.zeros((len(frames), head.classes.shape[1]), np.float32) if logits is None else logits
    )
    return head.blended(logits, head.distances(frames)).argmax(axis=1).tolist()


def is_unknown(head, frames):
    return bool((head.oddness(head.distances(frames)).min(axis=1) > 1).all())


@pytest.fixture(scope="module")
def head():
    return head_of(*([taught(changed)] for changed in STATES))


@pytest.mark.parametrize("label", range(len(STATES)))
def test_a_state_is_told_by_its_own_places_against_the_whole_frame(head, label):
    frames = made_up_frames(20, seed=1, changed=STATES[label])
    assert labels(head, frames, logits=5 * noise_of(20, 3)) == [label] * 20
    assert (head.oddness(head.distances(frames))[:, label] < 1).all()


def test_a_change_anywhere_else_is_unknown(head):
    for place in set(range(PLACES)) - {3}:
        assert is_unknown(head, made_up_frames(3, seed=1, changed=[place]))


def test_the_deciding_places_are_those_that_differ(head):
    distances = head.distances(made_up_frames(1, seed=1, changed=STATES[2]))
    deciding = head.deciding(distances, 2, 0)
    assert tuple(np.flatnonzero(deciding > 0.01 * deciding.max())) == STATES[2]


def test_the_whole_frame_decides_about_a_thing_that_moves():
    moving = np.concatenate([made_up_frames(1, seed=at, changed=[at]) for at in range(12)])
    head = head_of([taught(())], [places_of(moving)])
    elsewhere, logits = made_up_frames(1, seed=20, changed=[15]), np.float32([[0, 5]])
    assert not head.decides(0, 1)
    assert labels(head, elsewhere, logits) == [1]


def test_a_night_in_later_tasks_is_as_one_in_the_first():
    days, nights = (
        [made_up_frames(5, changed=changed, light=light) for changed in STATES[:2]]
        for light in (0, 1)
    )
    pairs = list(zip(days, nights, strict=True))
    first = head_of(*([places_of(np.concatenate(pair))] for pair in pairs))
    later = head_of(*(list(map(places_of, pair)) for pair in pairs))
    tonight = made_up_frames(10, seed=1, changed=STATES[1], light=1)
    assert is_unknown(head_of(*([places_of(day)] for day in days)), tonight)
    assert labels(first, tonight) == labels(later, tonight) == [1] * 10
    assert first.distances(tonight).nearest[:, 1].mean() == pytest.approx(
        later.distances(tonight).nearest[:, 1].mean(), rel=0.25
    )


def test_a_light_that_only_one_class_was_taught_in_is_no_sign_of_that_class():
    days = [[taught(changed)] for changed in STATES[:2]]
    head = head_of([*days[0], taught((), light=1)], days[1])
    assert head.trust == pytest.approx(head_of(*days).trust, abs=0.05)
    shut, opened = (made_up_frames(1, seed=1, changed=at, light=1) for at in STATES[:2])
    distances = head.distances(np.concatenate([shut, opened]))
    assert (head.leads(distances)[:, 0, 1] > 0).tolist() == [True, False]
    assert (head.oddness(distances).diagonal() > 1).tolist() == [False, True]


def test_a_wrong_frame_is_outweighed_and_found():
    wrong = made_up_frames(1, seed=2, changed=STATES[1])
    head = head_of([taught(()), places_of(wrong)], [taught(STATES[1])])
    assert labels(head, made_up_frames(10, seed=1, changed=STATES[1])) == [1] * 10
    assert (head.winner_against(0, wrong), head.winner_against(1, wrong)) == (1, None)


def test_only_classes_that_share_a_scene_go_by_places():
    parts = {0: [taught(())], 2: [taught((), site=1)], 3: [taught((3,))]}
    head = fitted_places(parts, alike(4))
    assert head.labels == [0, 3]
    logits = noise_of(6, 4)
    blended = head.blended(logits, head.distances(made_up_frames(6)))
    assert_close(blended[:, 1:3], logits[:, 1:3])
    assert blended[:, 0] == pytest.approx(logits[:, [0, 3]].max(axis=1), abs=1e-5)
    assert fitted_places({0: parts[0], 1: parts[2]}, alike(2)) is None
    assert fitted_places({0: parts[0]}, alike(1)).labels == [0]
    assert head_of([places_of(made_up_frames(1))]) is None
    assert fitted_places(parts, alike(MOST_CLASSES + 1)) is None


def test_frames_that_are_all_the_same_give_a_finite_head():
    flat = np.ones((3, PLACES, 32), np.float32)
    for head in (head_of([places_of(flat)]), head_of([taught(())], [taught(())])):
        assert all(np.isfinite(array).all() for array in vars(head).values())
        assert np.isfinite(head.distances(flat).nearest).all()


def test_classes_that_differ_evenly_go_by_whole_frames():
    assert head_of([taught(())], [taught((), light=1)]) is None


def test_things_that_whole_frames_tell_apart_are_known_where_they_were_never_taught():
    parts = {0: [taught(())], 1: [taught((3, 4))]}
    elsewhere, by_frame = made_up_frames(1, changed=(11, 12)), np.array([[0, 3]], np.float32)
    two_things = np.eye(2, 384, dtype=np.float32) + 0.05
    assert labels(fitted_places(parts, two_things), elsewhere, by_frame) == [1]
    assert labels(fitted_places(parts, alike(2)), elsewhere, by_frame) == [0]
