"""Merges against an oracle, on made-up features, so that hundreds of histories take seconds."""

from collections import defaultdict
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

import numpy as np
import pytest
from helpers.features import (
    EXACT,
    assert_close,
    blank_model,
    evidence_of,
    hash_of,
    last_id,
    merged,
    teach,
)
from helpers.models import same

from everlearn import EverlearnError
from everlearn.model import changes, history, reduction
from everlearn.model.changes import purged, renamed
from everlearn.model.records import task_records

BLANK = blank_model(EXACT)
YEAR = timedelta(days=365)


class Clock:
    """It moves on by a second whenever it is read, and may be set wrong."""

    def __init__(self):
        self.time, self.error = datetime(2027, 1, 1, tzinfo=timezone.utc), timedelta()

    fromisoformat = staticmethod(datetime.fromisoformat)

    def now(self, _):
        self.time += timedelta(seconds=1)
        return self.time + self.error


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(history, "datetime", clock := Clock())
    return clock


class World:
    """Teaches random features, and remembers each by its hash."""

    def __init__(self, seed=0):
        self.rng, self.features = np.random.default_rng(seed), {}

    def photos(self, count):
        features = self.rng.normal(self.rng.normal(3, 2, 6), size=(count, 1, 6)).astype(np.float32)
        self.features |= zip(hash_of(features).tolist(), features[:, 0], strict=True)
        return features

    def teach(self, model, *names, count=4):
        features = np.vstack([self.photos(count) for _ in names])
        return teach(model, features, np.repeat(names, count))

    def images_of(self, model):
        found = defaultdict(list)
        for label, photo, _ in model.hashes.tolist():
            found[model.card.classes[label]].append(photo)
        return found

    def check(self, model):
        """That its statistics are those of the images that it says it has."""
        images = self.images_of(model)
        assert {name: len(own) for name, own in images.items()} == model.card.images
        if not images:
            return
        moments, scatter = evidence_of(model).moments(), np.zeros((6, 6))
        for row, name in enumerate(model.card.classes):
            own = np.array([self.features[at] for at in images[name]], float)
            assert moments.counts[row] == pytest.approx(len(own))
            assert_close(moments.means[row], own.mean(axis=0), atol=2e-4)
            scatter += (own - own.mean(axis=0)).T @ (own - own.mean(axis=0))
        assert_close(moments.scatter, scatter, atol=1e-4 * scatter.max() + 1e-6)


@pytest.fixture
def world():
    return World()


def forget(model, *names):
    return changes.forgotten(model, names, keep=None)


def test_the_order_of_the_models_changes_no_bit(world):
    models = [world.teach(BLANK, *names) for names in ("ab", "bc", "cad")]
    first, second = merged(*models), merged(*models[::-1], models[1])
    world.check(first)
    assert first.card.images == {"a": 8, "b": 8, "c": 8, "d": 4}
    assert (first.card.version, first.card.classes) == (second.card.version, list("abcd"))
    assert same(first.packed().arrays, second.packed().arrays)


def test_clones_that_were_never_merged_need_no_base(world):
    past = world.teach(world.teach(BLANK, "a"), "a", "b")
    first, second = (world.teach(world.teach(past, "a"), name) for name in "cd")
    world.check(result := merged(first, second))
    assert result.card.images == {"a": 16, "b": 4, "c": 4, "d": 4}


def test_a_model_that_has_it_all_keeps_its_version(world):
    own = world.teach(BLANK, "a")
    fleet = merged(own, world.teach(BLANK, "b"))
    assert merged(own, fleet).card == merged(fleet).card == fleet.card


def test_a_task_is_mended_on_another_device_after_many_rounds(world):
    slip = world.teach(world.teach(BLANK, "a"), "a", count=3)
    fleet = merged(slip, world.teach(BLANK, "b"))
    for _ in range(3):
        fleet = merged(world.teach(fleet, "b"), slip)
    result = merged(changes.relabelled(fleet, last_id(slip), "c"), slip, world.teach(fleet, "a"))
    world.check(result)
    assert result.card.images == {"a": 8, "b": 16, "c": 3}


def test_the_same_photos_count_once_and_an_overlap_is_told(world, caplog):
    photos, past = world.photos(6), world.teach(BLANK, "b")
    first, second = teach(past, photos[:4], "a"), teach(BLANK, photos[3::-1], "a")
    world.check(twins := merged(first, second))
    assert (twins.card.images["a"], caplog.text) == (4, "")
    assert changes.unlearned(twins, [last_id(first)]).card.images["a"] == 4
    overlapping = merged(twins, teach(past, photos[2:], "a"))
    assert "2 image(s) of 'a' are in several tasks that overlap" in caplog.text
    caplog.clear()
    merged(overlapping, world.teach(past, "b"))
    assert caplog.text == ""


def test_a_rename_reaches_what_others_taught_meanwhile_and_the_later_wins(world, caplog):
    past = merged(world.teach(BLANK, "a", "b"))
    first, taught = world.teach(renamed(past, "a", "x"), "a"), world.teach(past, "a")
    world.check(result := merged(first, taught))
    assert result.card.images == {"x": 8, "b": 4, "a": 4}
    assert "renamed a to x" in caplog.text
    assert "split" not in caplog.text
    assert merged(renamed(past, "a", "y"), first, taught).card.classes == ["y", "b", "a"]


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_clock_that_was_ahead_decides_no_later_rename(world, clock, is_merged):
    past = merged(world.teach(BLANK, "a"))
    clock.error = YEAR
    ahead = renamed(world.teach(past, "b"), "a", "early")
    clock.error = timedelta()
    past = ahead = merged(ahead) if is_merged else ahead
    other = (
        past
        if is_merged
        else merged(world.teach(BLANK, "c"), changes.undone(changes.undone(ahead)))
    )
    assert (
        "late" in merged(ahead, renamed(other, "early" if is_merged else "a", "late")).card.images
    )
    twice = renamed(renamed(ahead, "early", "x"), "x", "y")
    assert (
        "late" in merged(twice, renamed(other, "early" if is_merged else "a", "late")).card.images
    )


def test_a_new_name_that_one_device_renames_is_not_split_in_silence(world, caplog):
    past = merged(world.teach(BLANK, "a"))
    first, second = (
        renamed(world.teach(past, "kiwi"), "kiwi", "Kiwi fruit"),
        world.teach(past, "kiwi"),
    )
    result = merged(first, second)
    assert "'kiwi' is now split: one model renamed it to 'Kiwi fruit'" in caplog.text
    mended = renamed(result, "kiwi", "Kiwi fruit", merge=True)
    assert merged(mended, world.teach(second, "kiwi")).card.images == {"a": 4, "Kiwi fruit": 12}


def test_classes_that_met_in_a_merge_stay_one(world):
    first, second = world.teach(BLANK, "a"), world.teach(BLANK, "a")
    assert merged(merged(first, second), renamed(second, "a", "x")).card.images == {"x": 8}


def test_a_rename_onto_another_devices_class_is_told(world, caplog):
    result = merged(renamed(world.teach(BLANK, "a"), "a", "b"), world.teach(BLANK, "b"))
    assert (result.card.images, "joins 'a' to" in caplog.text) == ({"b": 8}, True)


def test_a_forgotten_class_stays_forgotten_and_says_so(world, caplog):
    past = merged(world.teach(BLANK, "a", "b"))
    result = merged(forget(past, "a"), world.teach(past, "b"))
    assert (result.card.images, "forgot a" in caplog.text) == ({"b": 8}, True)
    assert merged(result, past).card.classes == ["b"]


@pytest.mark.parametrize("purge", [False, True])
def test_a_forgotten_class_comes_back_only_with_newer_images_and_says_so(world, caplog, purge):
    past = merged(world.teach(BLANK, "a", "b"))
    without = merged(purged(forget(past, "a"))) if purge else forget(past, "a")
    world.check(result := merged(without, world.teach(past, "a", count=3)))
    assert result.card.images == {"a": 3, "b": 4}
    assert "'a' was forgotten on one model and is back" in caplog.text


def test_a_device_that_takes_a_merge_hears_what_it_does_to_its_classes(world, caplog):
    past = merged(world.teach(BLANK, "a", "b", "c", "d"))
    own = forget(past, "a")
    fleet = merged(own, renamed(forget(world.teach(past, "a"), "d"), "b", "c", merge=True))
    caplog.clear()
    merged(fleet, replacing=own)
    for told in ("'a' was forgotten", "joined b to c", "forgot d"):
        assert told in caplog.text


def test_a_purged_name_stays_out_of_the_history(world):
    forgotten = forget(renamed(world.teach(BLANK, "secret", "b"), "secret", "hidden"), "hidden")
    other = world.teach(forgotten, "c")
    for models in ([purged(forgotten), other], [other, purged(forgotten)]):
        text = repr(merged(*models).card)
        assert ("secret" in text, "hidden" in text) == (False, False)


def test_two_purges_from_one_version_both_hold(world):
    past = merged(world.teach(BLANK, "a", "b"))
    fetched = world.teach(past, "secret")
    result = merged(fetched, purged(past), purged(changes.undone(fetched)))
    assert ("secret" in repr(result.card), result.card.classes) == (False, ["a", "b"])


def test_a_purge_reaches_a_devices_undone_tasks(world):
    past = merged(world.teach(BLANK, "secret", "b"))
    own = changes.undone(world.teach(past, "secret"))
    result = merged(merged(own, purged(forget(past, "secret"))), replacing=own)
    assert ("secret" in repr(result.card), len(result.parts)) == (False, 1)


def test_forgetting_a_class_spares_what_another_device_moved_out_of_it(world, caplog):
    past = world.teach(world.teach(BLANK, "a"), "a", count=3)
    result = merged(changes.relabelled(past, last_id(past), "b"), forget(past, "a"))
    assert (result.card.images, "forgot a," in caplog.text) == ({"b": 3}, True)


def test_a_purge_keeps_the_name_of_a_move_that_may_win_again(world, clock):
    past = world.teach(BLANK, "a")
    first, second = (changes.relabelled(past, last_id(past), name) for name in "pq")
    hub = purged(merged(first, second))
    clock.error = -YEAR
    assert merged(hub, changes.relabelled(second, last_id(past), "r")).card.images == {"p": 4}


def test_twins_are_refused(world):
    with pytest.raises(EverlearnError, match=r"another spelling.*everlearn rename"):
        merged(world.teach(BLANK, "Oat milk"), world.teach(BLANK, "oat-milk"))


def test_joining_two_classes_is_teaching_them_as_one(world):
    model = world.teach(world.teach(BLANK, "mlik", "b", "milk"), "mlik")
    world.check(joined := renamed(model, "mlik", "milk", merge=True))
    assert list(joined.card.images.items()) == [("b", 4), ("milk", 12)]
    assert [task.classes for task in task_records(joined)] == [{"milk": 8, "b": 4}, {"milk": 4}]
    assert changes.undone(joined).card == model.card


class Act(NamedTuple):
    """Something that a device did to some photos, and what it knew of when it did."""

    kind: str
    photos: frozenset
    name: str | None
    time: datetime
    known: frozenset


class Oracle:
    """What should count after any set of acts, worked out photo by photo."""

    def __init__(self):
        self.acts = []

    def after(self, known, kind, photos, name, time):
        self.acts.append(Act(kind, frozenset(photos), name, time, known))
        return known | {len(self.acts) - 1}

    def names(self, known):
        by_photo = defaultdict(dict)
        for number in known:
            for photo in self.acts[number].photos:
                by_photo[photo][number] = self.acts[number]
        return {photo: self._name(acts) for photo, acts in by_photo.items() if self._counts(acts)}

    def _counts(self, acts):
        kinds = {act.kind for act in acts.values()}
        move = self._move(acts) if "teach" in kinds else None
        removed = any(
            act.kind == "remove" or (act.kind == "forget" and move in act.known)
            for act in self._last(acts, "remove", "forget", "restore").values()
        )
        return "teach" in kinds and "erase" not in kinds and not removed

    def _name(self, acts):
        return acts[self._move(acts)].name

    def _move(self, acts):
        return max(self._last(acts, "teach", "move"), key=lambda number: acts[number].time)

    def _last(self, acts, *kinds):
        own = {number: act for number, act in acts.items() if act.kind in kinds}
        known = {number for act in own.values() for number in act.known}
        return {number: act for number, act in own.items() if number not in known}


@pytest.mark.parametrize("seed", range(200))
def test_any_life_of_a_fleet_counts_the_right_photos(seed, clock):
    """With clones, restored backups, purges, missed halves of rounds, and wrong clocks."""
    world, oracle, rng = World(seed), Oracle(), np.random.default_rng(seed)
    renames = seed % 2  # the oracle knows nothing of names then, and only of which photos count
    devices = [(BLANK, frozenset())] * 5
    hub, backups, inbox, tasks = devices[0], list(devices), {}, {}

    def changed(model, known, kind):
        counting = {photo: name for name, own in world.images_of(model).items() for photo in own}
        name, other = rng.choice(list("abcde"), 2, replace=False).tolist()
        ids = [task.id for task in task_records(model)]
        id = ids[rng.integers(len(ids))] if ids else "none"
        photos = tasks.get(id, set())
        if kind == "unlearn":
            after, act = changes.unlearned(model, [id]), ("remove", photos & counting.keys(), None)
        elif kind == "restore":
            after, act = changes.restored(model, [id]), ("restore", photos - counting.keys(), None)
        elif kind == "relabel":
            moving = {photo for photo in photos if counting.get(photo, name) != name}
            after, act = changes.relabelled(model, id, name), ("move", moving, name)
        elif kind == "forget":
            after, act = forget(model, name), ("forget", world.images_of(model)[name], None)
        elif kind == "purge":
            taught = {photo for each in ids for photo in tasks[each]}
            after, act = purged(model), ("erase", taught - counting.keys(), None)
        elif kind == "rename":
            return renamed(model, name, other, merge=other in model.card.images), known
        elif kind == "undo":
            return changes.undone(changes.undone(forget(world.teach(model, name), name))), known
        else:
            after = teach(model, features := world.photos(rng.integers(1, 4)), name)
            tasks[last_id(after)] = set(hash_of(features).tolist())
            act = "teach", tasks[last_id(after)], name
        return after, oracle.after(known, *act, clock.time + clock.error)

    def check(model, known):
        world.check(model)
        found = [(photo, name) for name, own in world.images_of(model).items() for photo in own]
        expected = oracle.names(known)
        assert sorted(photo for photo, _ in found) == sorted(expected)
        assert renames or dict(found) == expected

    kinds = ["teach"] * 6 + ["unlearn", "restore", "relabel", "forget", "purge", "undo"]
    for _ in range(6):
        for at in rng.integers(5, size=10):
            clock.error = YEAR * int(rng.choice([0, 0, 0, 0, 1, -1]))
            kind = rng.choice([*kinds, "clone", "backup", *["rename"] * 2 * renames])
            if kind == "clone":
                devices[at] = devices[rng.integers(5)]
            elif kind == "backup":
                devices[at] = backups[rng.integers(len(backups))]
            else:
                with suppress(EverlearnError):  # as when there is no such class
                    devices[at] = changed(*devices[at], kind)
            backups.append(devices[at])
        heard = [at for at in range(5) if rng.random() < 0.8]
        inbox |= {at: devices[at] for at in heard}
        models, known = zip(hub, *inbox.values(), strict=True)
        check(*(hub := (merged(*models), frozenset().union(*known))))
        for at in heard:
            if rng.random() < 0.8:
                devices[at] = merged(hub[0], replacing=devices[at][0]), hub[1]
                assert devices[at][0].card.version == hub[0].card.version
    models, known = zip(hub, *devices, *backups, strict=True)
    check(merged(*models), frozenset().union(*known))


@pytest.mark.parametrize("seed", range(20))
def test_a_fleet_past_its_limits_counts_each_photo_once(seed, monkeypatch):
    monkeypatch.setattr(reduction, "MOST_APART", 8)
    monkeypatch.setattr(reduction, "LEFT_APART", 4)
    world, gone = World(seed), set()
    rng, hub, devices = world.rng, BLANK, [BLANK] * 4
    for _ in range(8):
        for at in rng.integers(4, size=8):
            model = devices[at] = world.teach(devices[at], rng.choice(list("ab")), count=1)
            with suppress(EverlearnError):  # it is pooled, or gone already
                id = rng.choice([task.id for task in task_records(model)])
                if rng.random() < 0.3:
                    devices[at] = changes.unlearned(model, [id])
                    gone |= set(model.hashes[:, 1]) - set(devices[at].hashes[:, 1])
        heard = [at for at in range(4) if rng.random() < 0.7]
        hub = merged(hub, *(devices[at] for at in heard))
        devices = [hub if at in heard else own for at, own in enumerate(devices)]
    hub = merged(hub, *devices)
    assert sorted(hub.hashes[:, 1]) == sorted(world.features.keys() - gone)
    assert evidence_of(hub).moments().counts == pytest.approx(list(hub.card.images.values()))
    assert (
        len(hub.parts) <= 8 + 2 + 4 * 2
    )  # a pool for each class, and for what is gone of each key
