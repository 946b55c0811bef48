"""Which models can be merged, and what is said of those that cannot."""

import copy

import pytest
from helpers.marks import torch_case
from helpers.models import QUICK, taught
from helpers.pictures import scenes
from helpers.stored import FORMAT_1, load_format_1

from everlearn import EverlearnError


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"size": 16}, "size: 32 and 16"),
        ({"method": "slda"}, "method: auto and slda"),
        ({"settings": {"head.features": "class"}}, "features: class token \\+"),
        ({"settings": {"images.test": "centre"}}, "images.test: whole and centre"),
        torch_case({"method": "cps", "settings": QUICK}, "method cps"),
        torch_case({"method": "ranpac", "settings": {"head.width": 50}}, "method ranpac"),
    ],
)
def test_what_differs_is_named(backbone, options, named):
    learner = taught(backbone, [0, 1])
    with pytest.raises(EverlearnError, match=named):
        learner.merge(taught(backbone, [2, 3], **options))
    assert learner.classes == ["0", "1"]


def test_another_backbone_is_named(backbone):
    with pytest.raises(EverlearnError, match=r"differ in backbone.*dinov2"):
        taught(backbone, [0]).merge(taught(FORMAT_1.parent / "dinov2", [1]))


def test_prompts_merge_only_with_the_very_same(backbone):
    first = load_format_1("auto-kept", backbone)
    second, alone = copy.copy(first), copy.copy(first)
    for learner, task in ((first, scenes([7], 1)), (second, scenes([8], 1))):
        assert learner.learn(*task).prompts == alone.learn(*task).prompts == "kept"
    first.merge(second)
    images = scenes([7, 8], 3, seed=1)[0]
    assert first.embed(images) == pytest.approx(alone.embed(images))
    assert [at.label for at in first.predict(images)] == [at.label for at in alone.predict(images)]
    for other in ("auto-later-share", "auto-dropped"):
        with pytest.raises(EverlearnError, match="differ in their trained prompts"):
            first.merge(FORMAT_1 / f"{other}.safetensors")
