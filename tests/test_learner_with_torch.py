"""`Learner` in a program that uses torch itself: its global modes and its data sets."""

import weakref
from contextlib import contextmanager

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from helpers.models import same
from helpers.pictures import tinted

from everlearn import Learner, SettingError
from everlearn.images.find import find_labelled
from everlearn.images.sources import direct_source
from everlearn.recipes.catalogue import METHODS


@contextmanager
def hosts_modes():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            yield
            assert torch.is_autocast_enabled("cpu")
            assert (torch.ones(1).dtype, torch.ones(1).is_meta) == (torch.float64, True)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("method", "precision"), [*((name, "float32") for name in METHODS), ("cps", "int8")]
)
def test_the_callers_modes_of_torch_do_not_matter(method, precision, backbone, tmp_path):
    def run(path):
        settings = {"head.width": 50} if method == "ranpac" else {}
        Learner(backbone, method=method, settings=settings).save(path)
        learner = Learner.load(path, memory="60GB", precision=precision)
        for classes in [[0, 1], [2, 3]][: 1 if method == "joint" else 2]:
            learner.learn(tinted(classes, 2), epochs=3, save_to=path)
        return learner.predict(tinted(range(4), 1)[0])

    with hosts_modes():
        inside = run(tmp_path / "inside")
    assert inside == run(tmp_path / "outside")


@pytest.mark.parametrize("method", ["auto", "cps"])
def test_a_data_set_is_read_lazily_and_learned_as_its_images_are(
    method, backbone, tensors_of, monkeypatch
):
    images, labels = tinted([1, 2], 60)
    alive, counts = weakref.WeakValueDictionary(), []

    def counted(source):
        image = direct_source(source)
        alive[id(image)] = image
        counts.append(len(alive))
        return image

    class Pairs(torch.utils.data.Dataset):
        def __len__(self):
            return len(images)

        def __getitem__(self, place):
            tensor = torch.tensor(images[place]).permute(2, 0, 1) / 255
            return tensor, torch.tensor(int(labels[place]))

    lazy, held = (Learner(backbone, method=method) for _ in range(2))
    given = find_labelled(Pairs())
    assert not any(isinstance(image, np.ndarray) for image in given.images)
    monkeypatch.setattr("everlearn.images.reader.direct_source", counted)
    lazy.learn(Pairs(), epochs=3)
    assert max(counts) < 20
    held.learn(images, labels, epochs=3)
    assert same(tensors_of(lazy), tensors_of(held))
    assert lazy.evaluate(Pairs()) == held.evaluate(images, labels)


def test_a_data_set_that_can_only_be_iterated_may_have_a_length():
    images, labels = tinted([1, 2], 2)

    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return len(images)

        def __iter__(self):
            return zip(images, labels, strict=True)

    assert find_labelled(Stream()).labels == list(labels)


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_a_data_loader_is_pointed_to_its_data_set(batch):
    pairs = torch.utils.data.TensorDataset(torch.zeros(6, 3, 8, 8), torch.arange(6) // 3)
    loader = torch.utils.data.DataLoader(pairs, batch_size=batch)
    with pytest.raises(SettingError, match="DataLoader's `dataset`"):
        find_labelled(loader)
    assert find_labelled(loader.dataset).labels == list("000111")


def test_a_data_sets_own_error_reaches_its_author():
    class Holed(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, place):
            return {0: (np.zeros((8, 8, 3), np.uint8), "black")}[place]

    with pytest.raises(KeyError, match="1"):
        find_labelled(Holed())
