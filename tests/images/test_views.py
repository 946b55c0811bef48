"""Crops and their resizing, against torchvision's."""

from functools import partial

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from helpers.pictures import picture, seen
from PIL import Image, ImageOps
from torchvision import transforms
from torchvision.transforms import functional

from everlearn.images.decode import decode
from everlearn.images.views import Views


@pytest.mark.parametrize("shape", [(300, 200), (97, 211), (32, 32), (1, 1), (500, 3)])
def test_test_views_match_torchvision(shape):
    image, bicubic = picture(*shape), transforms.InterpolationMode.BICUBIC
    centre = transforms.CenterCrop(56)(transforms.Resize(64, bicubic)(image))
    assert np.abs(seen(image) - np.asarray(centre)).max() <= 1
    whole = transforms.Resize((56, 56), bicubic)(image)
    assert np.abs(seen(image, test="whole") - np.asarray(whole)).max() <= 1


@pytest.mark.parametrize("shape", [(300, 200), (40, 900)])
def test_training_crops_are_distributed_as_torchvisions(shape):
    rng, image = np.random.default_rng(0), picture(*shape)
    crops = [Views().for_training(rng, *shape) for _ in range(3000)]
    ours = np.array([(t, x, b - t, r - x) for x, t, r, b in (crop.box for crop in crops)])
    torch.manual_seed(0)
    draw = partial(transforms.RandomResizedCrop.get_params, image, (0.08, 1), (3 / 4, 4 / 3))
    theirs = np.array([draw() for _ in range(3000)])
    assert ours.mean(0) == pytest.approx(theirs.mean(0), rel=0.06, abs=0.5)
    assert ours.std(0) == pytest.approx(theirs.std(0), rel=0.1, abs=0.5)
    assert np.mean([crop.mirrored for crop in crops]) == pytest.approx(0.5, abs=0.03)


def test_a_training_view_is_its_crop_resized_and_mirrored():
    image = picture(120, 90)
    for seed in range(4):
        crop = Views().for_training(np.random.default_rng(seed), *image.size)
        expected = image.crop(crop.box).resize((32, 32), Image.Resampling.BICUBIC)
        expected = np.asarray(ImageOps.mirror(expected) if crop.mirrored else expected)
        view = decode(image, partial(Views().for_training, np.random.default_rng(seed)), 32)
        assert np.abs(view.astype(int) - expected)[3:-3, 3:-3].max() <= 1


def test_bilinear_views_are_torchvisions():
    image, views = (
        picture(32, 32),
        Views(test="whole", training_filter="bilinear", test_filter="bilinear"),
    )
    for seed in range(20):
        crop = views.for_training(np.random.default_rng(seed), 32, 32)
        left, top, right, bottom = crop.box
        theirs = functional.resized_crop(image, top, left, bottom - top, right - left, [224, 224])
        theirs = functional.hflip(theirs) if crop.mirrored else theirs
        assert np.array_equal(decode(image, lambda *_, crop=crop: crop, 224), theirs)
    ours = decode(image, lambda *size: views.for_testing(224, *size), 224)
    assert np.array_equal(ours, functional.resize(image, 224))
