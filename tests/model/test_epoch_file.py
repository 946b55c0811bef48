"""Resuming an interrupted task from its last epoch."""

import pytest
from helpers.faults import files_left
from helpers.marks import needs_torch
from helpers.models import QUICK, same
from helpers.pictures import tinted

from everlearn import Learner

pytestmark = needs_torch

TASK = tinted([1, 2], 8)


def interrupt(learner, task, path, epoch, **options):
    def progress(activity, done, total):
        if activity.startswith(f"epoch {epoch}/"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        learner.learn(task, save_to=path, progress=progress, **options)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("auto", {"prompts": "shared"}),
        ("cps", {}),
        ("cps", {"training.reused_views": 1}),
        ("c-prompt", {"prompts.length": 2}),
        ("er", {"training.rate": 0.001}),
        ("ranpac", {"prompts": "shared", "head.width": 20}),
    ],
    ids=str,
)
def test_a_task_resumes_with_the_result_of_an_unbroken_run(
    backbone, method, settings, tensors_of, tmp_path
):
    def new():
        return Learner(backbone, method=method, settings=QUICK | settings)

    task, path, activities = (
        tinted([1, 2], 20, spread=75) if method == "auto" else TASK,
        tmp_path / "m",
        [],
    )
    (unbroken := new()).learn(task)
    for epoch in (2, 5):
        interrupt(new(), task, path, epoch)
    new().learn(task, save_to=path, progress=lambda activity, *_: activities.append(activity))
    assert {each[:9] for each in activities if each.startswith("epoch")} == {"epoch 5/5"}
    assert same(tensors_of(Learner.load(path)), tensors_of(unbroken))
    assert files_left(tmp_path) == ["m"]


@pytest.mark.parametrize("change", ["seed", "epochs", "pixels", "labels", "damage"])
def test_only_the_very_same_task_resumes(cps_model, change, tensors_of):
    interrupt(Learner.load(cps_model), TASK, cps_model, 2, epochs=3)
    images, labels = TASK
    task = (
        [255 - images[0], *images[1:]] if change == "pixels" else images,
        labels[::-1] if change == "labels" else labels,
    )
    options = {"seed": int(change == "seed"), "epochs": 3 + (change == "epochs")}
    [epoch] = cps_model.parent.glob(".*.epoch")
    if change == "damage":
        epoch.write_bytes(epoch.read_bytes()[:-4] + b"junk")
    fresh, learner = Learner.load(cps_model), Learner.load(cps_model)
    fresh.learn(task, **options)
    learner.learn(task, save_to=cps_model, **options)
    assert same(tensors_of(learner), tensors_of(fresh))
