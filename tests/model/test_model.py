"""Changing a model, and the earlier states that it keeps."""

import random

import pytest
from helpers.marks import torch_case
from helpers.models import same
from helpers.pictures import tinted

from everlearn import EverlearnError, Learner

TASK = tinted([1, 2], 8)


@pytest.mark.parametrize("method", ["auto", torch_case("cps")])
@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_changes_keeps_names_and_undo_exact(
    backbone, method, seed, tensors_of, tmp_path
):
    def answered(learner):
        """With classes by their place, which renaming leaves alone."""
        found = learner.predict(TASK[0][::8]) if learner.classes else []
        return [(learner.classes.index(each.label), each.score, each.unknown) for each in found]

    rng, path, learner = random.Random(seed), tmp_path / "model", Learner(backbone, method=method)
    classes, earlier = [], []
    for step in range(16):
        change = rng.choice(
            ["learn", "forget", "rename", "undo", "purge"] if classes else ["learn"]
        )
        now = classes, tensors_of(learner), answered(learner)
        if change == "learn":
            images, labels = tinted(rng.sample(range(6), 2), rng.randint(1, 3), step)
            learner.learn(images, labels, epochs=1)
            classes = list(dict.fromkeys(classes + labels))
        elif change == "forget":
            learner.forget(gone := rng.choice(classes))
            classes = [name for name in classes if name != gone]
        elif change == "rename":
            learner.rename(old := rng.choice(classes), f"n{step}")
            classes = [f"n{step}" if name == old else name for name in classes]
            assert same(tensors_of(learner), now[1])
            assert answered(learner) == now[2]
        elif change == "purge":
            learner.forget(purge=True)
            earlier = []
        elif not earlier:
            with pytest.raises(EverlearnError, match="nothing to undo"):
                learner.undo()
        else:
            learner.undo()
            classes, tensors, answers = earlier.pop()
            assert same(tensors_of(learner), tensors)
            assert answered(learner) == answers
        if change in ("learn", "forget", "rename"):
            earlier = [*earlier, now] if method == "auto" else [now]
        answers = answered(learner)
        learner.save(path)
        if rng.random() < 0.5:
            learner = Learner.load(path)
        assert learner.classes == classes
        assert answered(learner) == answers
