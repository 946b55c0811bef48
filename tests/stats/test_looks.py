"""From a class's frames to its looks."""

import numpy as np
import pytest
from helpers.features import assert_close
from helpers.yard import WIDTH, made_up_frames, places_of

from everlearn.model.places import LOOKS_A_PART
from everlearn.stats.looks import (
    SHRINKAGE,
    is_one_scene,
    leading_directions,
    looks_of,
    nuisance_of,
    squares_of,
    steady_frames,
)

DAY, NIGHT = made_up_frames(5), made_up_frames(5, light=1)


def test_a_fixed_camera_is_known_in_any_light_and_other_photos_are_not():
    by_hand = np.concatenate([made_up_frames(1, site=site) for site in range(8)])
    assert steady_frames(np.concatenate([DAY, NIGHT])).all()
    assert steady_frames(np.concatenate([by_hand[1:3], DAY])).tolist() == [False] * 2 + [True] * 5
    assert not steady_frames(np.concatenate([by_hand, DAY[:2]])).any()
    assert not steady_frames(DAY[:1]).any()
    assert is_one_scene(DAY[:1], made_up_frames(1, light=2, changed=[0, 1, 2]))
    assert not is_one_scene(DAY, by_hand[1:])


def test_frames_are_joined_by_their_light_whatever_has_moved():
    frames = np.concatenate([DAY, made_up_frames(1, changed=[3, 4]), NIGHT])
    order = np.random.default_rng(0).permutation(len(frames))
    looks = looks_of(frames[order], [1] * len(frames), usual=4, most=4)
    assert sorted(looks.frames) == [5, 6]
    for look, mean in enumerate(looks.means):
        assert len(set(order[looks.members == look] > 5)) == 1
        assert_close(mean, frames[order][looks.members == look].mean(axis=0))


def test_a_part_keeps_few_looks_and_all_its_frames_count():
    frames = np.concatenate([made_up_frames(2, light=light) for light in range(6)])
    places = places_of(frames)
    assert (len(places.frames), sum(places.frames)) == (LOOKS_A_PART, 12)
    mean = np.average(places.looks.values, axis=0, weights=places.frames)
    assert_close(mean, frames.mean(axis=0), atol=5e-3)


def test_the_nuisance_whitens_as_the_inverse_covariance_does():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((5, WIDTH), np.float32)
    covariance, shifts = rows.T @ rows, rng.standard_normal((7, WIDTH), np.float32)
    nuisance = nuisance_of(*leading_directions(covariance, 8), covariance.trace())
    level = SHRINKAGE * covariance.trace() / WIDTH
    inverse = np.linalg.inv((1 - SHRINKAGE) * covariance / level + np.eye(WIDTH))
    found = squares_of(shifts) - squares_of(shifts @ nuisance)
    assert found == pytest.approx(((shifts @ inverse) * shifts).sum(axis=1), rel=1e-3)


def test_the_looks_of_different_cameras_stay_apart_while_there_is_room():
    cameras = np.concatenate([made_up_frames(1, site=site) for site in range(6)])
    lights = np.concatenate([made_up_frames(1, light=light) for light in range(6)])
    counts = [len(looks_of(each, [1] * 6, usual=3, most=5).means) for each in (cameras, lights)]
    assert counts == [5, 3]
