"""A model's size stays bounded, and devices that reduce it apart still merge."""

import numpy as np
import pytest
from helpers.features import (
    EXACT,
    assert_close,
    blank_model,
    draw,
    evidence_of,
    hash_of,
    last_id,
    merged,
    moments_of,
    teach,
)

from everlearn import EverlearnError
from everlearn.model import changes, reduction
from everlearn.model.parts import CROP

FEATURES, _ = draw([40])


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    for name, value in {
        "MOST_APART": 8,
        "LEFT_APART": 4,
        "USUAL_ROWS": 60,
        "USUAL_IMAGES": 120,
        "MOST_ROWS": 80,
    }.items():
        monkeypatch.setattr(reduction, name, value)


def one_by_one(model, photos):
    ids = []
    for photo in photos:
        model = teach(model, photo[None], "a")
        ids.append(last_id(model))
    return model, ids


@pytest.mark.parametrize(
    ("sizes", "images", "cap"),
    [([10, 20], 30, 60), ([10, 100, 100], 60, 25), ([100, 100], 140, 35), ([9] * 99, 999, 2)],
)
def test_the_longest_runs_of_rows_are_cut_first(sizes, images, cap):
    assert reduction.row_cap(sizes, reduction.rows_allowed(images)) == cap


def test_rows_stay_within_their_limit_and_unused_crops_go_first():
    model = blank_model()
    for seed in range(5):
        model = teach(model, *draw([10, 10], seed, views=2))
    summaries = [part.summaries["head"] for part in model.parts]
    assert 50 < sum(len(each.rows) for each in summaries) <= 60
    assert not any(CROP in each.kinds for each in summaries[:-2])
    assert model.card.images == {"0": 50, "1": 50}


def test_old_parts_are_pooled_and_lose_nothing():
    model, ids = one_by_one(blank_model(EXACT), FEATURES)
    assert len(model.parts) <= 10
    assert sorted(model.hashes[:, 1]) == sorted(hash_of(FEATURES))
    ours, whole = evidence_of(model).moments(), moments_of(FEATURES, np.zeros(40, int))
    assert_close(ours.scatter, whole.scatter, atol=1e-3)
    assert changes.unlearned(model, ids[-3:]).card.images == {"a": 37}
    for change in (
        lambda: changes.unlearned(model, ids[:1]),
        lambda: changes.relabelled(model, ids[0], "b"),
    ):
        with pytest.raises(EverlearnError, match=r"pooled.*`forget`"):
            change()
    forgotten = changes.forgotten(model, ["a"], keep=None)
    assert changes.restored(forgotten, ids).card.images == {"a": 40}


@pytest.mark.parametrize("purge", [False, True])
def test_a_task_is_taken_back_exactly_though_another_device_has_pooled_it(purge):
    past, ids = one_by_one(blank_model(EXACT), FEATURES[:8])
    pooling, _ = one_by_one(past, FEATURES[8:12])
    assert len(pooling.parts[0].cells) > 2
    other = changes.unlearned(past, ids[1:2])
    result = merged(pooling, changes.purged(other) if purge else other)
    kept = np.delete(FEATURES[:12], 1, axis=0)
    assert result.card.images == {"a": 11}
    assert_close(evidence_of(result).moments().means[0], kept.mean(axis=(0, 1)))


def test_photos_taught_on_two_devices_still_count_once_when_they_are_old():
    twins = merged(*(teach(blank_model(), some, "a") for some in (FEATURES[:5], FEATURES[4::-1])))
    assert one_by_one(twins, FEATURES[5:25])[0].card.images == {"a": 25}


def test_a_forgotten_class_is_not_pooled_with_a_later_one_of_its_name():
    model, _ = one_by_one(blank_model(), FEATURES[:2])
    model, ids = one_by_one(changes.forgotten(model, ["a"], keep=None), FEATURES[2:4])
    model, _ = one_by_one(changes.unlearned(model, ids[:1]), FEATURES[4:20])
    assert changes.restored(changes.renamed(model, "a", "b"), ids[:1]).card.images == {"b": 18}


def test_pools_that_overlap_count_each_photo_once():
    past, _ = one_by_one(blank_model(), FEATURES[:6])
    first, second = (one_by_one(past, FEATURES[at : at + 17])[0] for at in (6, 23))
    result = merged(first, second)
    assert sorted(result.hashes[:, 1]) == sorted(hash_of(FEATURES))
    assert evidence_of(result).moments().counts.tolist() == [pytest.approx(40)]


def test_a_purge_wins_over_a_pool_and_what_goes_with_it_is_told(caplog):
    past, ids = one_by_one(blank_model(), FEATURES[:2])
    pooling, _ = one_by_one(past, FEATURES[2:12])
    result = merged(pooling, changes.purged(changes.unlearned(past, ids[:1])))
    assert hash_of(FEATURES)[0] not in result.hashes
    assert result.card.images["a"] == 12 - len(pooling.parts[0].cells) + 1
    assert "pooled with purged ones" in caplog.text
