"""What parts keep of a fixed camera's frames, and that it stays small."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.features import blank_model, draw, merged, noise_of, teach
from helpers.models import same
from helpers.yard import made_up_frames, places_of

from everlearn.model import changes, reduction
from everlearn.model.card import Pool
from everlearn.model.file_format import read_model, write_model
from everlearn.model.model import Model
from everlearn.model.places import MOST_CLASSES, MOST_LOOKS
from everlearn.stats.fitting import with_fitted_heads


def taught(model, name, seed, **options):
    places = {name: places_of(made_up_frames(2, seed, **options))}
    return teach(model, draw([2], seed)[0], name, places)


def looks_in(model):
    return sum(len(part.places.frames) for part in model.parts if part.places)


def test_places_come_back_from_a_file_with_their_own_parts(tmp_path):
    model = teach(taught(blank_model(), "a", 0), draw([3])[0], "by hand")
    both = places_of(np.concatenate([made_up_frames(2), made_up_frames(3, light=1)]))
    model = teach(model, draw([5], 1)[0], "b", {"b": both})
    write_model(tmp_path / "model", model)
    first, none, second = (part.places for part in read_model(tmp_path / "model").parts)
    assert (first.frames, none, second.frames) == ([2], None, [2, 3])
    assert same(first.arrays, model.parts[0].places.arrays)
    assert same(second.arrays, both.arrays)


@pytest.mark.parametrize("name", ["looks", "look_scales", "rows", "row_scales", "variances"])
def test_arrays_that_do_not_fit_their_records_are_refused(name):
    packed = taught(taught(blank_model(), "a", 0), "b", 1).packed()
    name = f"parts.places.{name}"
    with pytest.raises(ValueError, match=name):
        Model.unpacked(packed._replace(arrays={**packed.arrays, name: packed.arrays[name][1:]}))


def test_a_rare_light_and_a_rare_class_outlast_many_ordinary_days():
    model = taught(taught(blank_model(), "rare", 0), "usual", 1, light=1)
    for seed in range(2, MOST_LOOKS + 20):
        model = taught(model, "usual", seed)
    assert looks_in(model) == MOST_LOOKS
    assert all(part.places for part in (*model.parts[:2], model.parts[-1]))
    other = blank_model()
    for seed in range(100, 120):
        other = taught(other, "usual", seed)
    together = merged(model, other)
    assert looks_in(together) == MOST_LOOKS
    assert all(part.places for part in together.parts[:2])


def test_five_states_and_a_hundred_tasks_take_under_15_mb(tmp_path):
    """At the default backbone's sizes, with every state in every task, and in four lights."""
    blank, real = blank_model(), {"places": 64, "width": 384}
    settings = blank.card.settings | {"head.features": "joined"}
    model = Model(replace(blank.card, settings=settings, pools=(Pool(0, "mean", 1),) * 3), {})
    kept = [places_of(made_up_frames(2, light=light, **real)) for light in range(4)]
    names = np.repeat(list("abcde"), 4)
    for task in range(100):
        features = noise_of(20, 2, 1536) + np.float32(task)
        model = teach(model, features, names, dict.fromkeys("abcde", kept[task % 4]))
    write_model(tmp_path / "model", model := with_fitted_heads(model))
    assert model.arrays["fitted.head.places.looks"].shape == (5, 4, 64, 384)
    assert (tmp_path / "model").stat().st_size < 15e6


def test_tasks_that_were_undone_lose_their_places_first():
    model = taught(taught(blank_model(), "a", 0), "a", 1)
    for seed in range(2, MOST_LOOKS + 10):
        model = changes.undone(taught(model, "b", seed, site=seed))
    assert (looks_in(model), all(part.places for _, part in model.counted)) == (MOST_LOOKS, True)


def test_every_class_keeps_some_places():
    three = places_of(np.concatenate([made_up_frames(1, light=light) for light in range(3)]))
    model = blank_model()
    for seed in range(MOST_CLASSES + 3):
        name = str(seed % MOST_CLASSES)
        model = teach(model, draw([3], seed)[0], name, {name: three})
    assert len({label for label, part in model.counted if part.places}) == MOST_CLASSES


def test_an_old_night_is_not_pooled_away(monkeypatch):
    monkeypatch.setattr(reduction, "MOST_APART", 8)
    monkeypatch.setattr(reduction, "LEFT_APART", 4)
    model = taught(blank_model(), "a", 0, light=1)
    for seed in range(1, MOST_LOOKS + 20):
        model = taught(model, "a", seed)
    assert max(len(part.cells) for part in model.parts) > 1
    assert looks_in(model) == MOST_LOOKS
    assert any(at.places for at in model.parts if at.cells[0][0] == model.card.history[0].version)


def test_one_stray_scene_costs_other_photos_no_rows(monkeypatch):
    monkeypatch.setattr(reduction, "SCENE_ROWS", 10)
    monkeypatch.setattr(reduction, "CLASS_ROWS", 5)
    model = teach(taught(blank_model(), "a", 0), draw([20], 1)[0], "a")
    assert sum(len(part.summaries["head"].rows) for part in model.parts) == 20
