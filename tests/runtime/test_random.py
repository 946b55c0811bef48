"""Keyed random draws."""

from everlearn.runtime.random import Key


def test_draws_differ_by_seed_task_purpose_epoch_and_image():
    def draw(seed=0, task=1, purpose="crop", epoch=0, image=0):
        return Key(seed, task).rng(purpose, epoch, image).random()

    others = [draw(seed=1), draw(task=2), draw(purpose="order"), draw(epoch=1), draw(image=1)]
    assert draw() == draw()
    assert len({draw(), *others}) == 6
