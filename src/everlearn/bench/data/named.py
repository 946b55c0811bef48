"""The public sets that have a name here, each read from its published layout."""

import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from everlearn.bench.data.cifar import write_cifar
from everlearn.bench.data.downloads import Store
from everlearn.bench.data.remotes import REMOTES
from everlearn.bench.data.splits import DataSet, Example, read_folder
from everlearn.bench.digests import digest
from everlearn.bench.digits import NAMES, digit_images, write_images
from everlearn.errors import EverlearnError, cause_of
from everlearn.results import OnProgress

# The five of the OS-Prompt paper, in its order.
DOMAINS = ("clipart", "real", "infograph", "sketch", "painting")
TEST_DIGITS = 50


def read_named(name: str, copy: str | None, progress: OnProgress) -> DataSet:
    store = Store(name, copy, progress)
    try:
        return NAMED[name].read(store)
    except (OSError, ValueError, LookupError, TypeError, EOFError, pickle.PickleError) as error:
        where = getattr(error, "filename", None) or copy or store.cache
        raise EverlearnError(
            f"Cannot read {name} at {where}: {cause_of(error)}. It must be as it was published."
        ) from error


def _cifar100(store: Store) -> DataSet:
    if store.copy and (store.copy / "train").is_dir():  # as image files
        data = read_folder(str(store.copy), by_domain=False)
        if (sizes := (len(data.classes), len(data.train), len(data.test))) != NAMED["cifar100"][
            2:5
        ]:
            raise ValueError(
                "it has {} classes, with {} training and {} test images".format(*sizes)
            )
        return data
    source = store.folder(REMOTES["cifar-100-binary.tar.gz"], REMOTES["cifar-100-python.tar.gz"])
    files = [(str(each), each.stat().st_size) for each in sorted(source.glob("t*"))]
    folder = store.made(f"images-{digest(files)}", partial(write_cifar, source))
    return read_folder(str(folder), by_domain=False)


def _imagenet_r(store: Store) -> DataSet:
    root, numbers = store.folder(REMOTES["imagenet-r.tar"]), {}

    def split(name: str) -> list[Example]:
        # Two flat lists of YAML, which need no parser.
        text = store.file(REMOTES[f"imagenet-r_{name}.yaml"]).read_text()
        paths, targets = (part.split()[1::2] for part in text[len("data:") :].split("targets:"))
        examples = []
        for path, target in zip(paths, targets, strict=True):
            synset, file = PurePosixPath(path).parts[-2:]
            numbers[synset] = int(target)  # which are not in WordNet's order
            examples.append(Example(str(root / synset / file), synset))
        return examples

    return DataSet(split("train"), split("test"), sorted(numbers, key=numbers.__getitem__))


def _cub200(store: Store) -> DataSet:
    root = store.folder(REMOTES["CUB_200_2011.tgz"])
    files, numbers, trains = (
        dict(_pairs(root / f"{name}.txt"))
        for name in ("images", "image_class_labels", "train_test_split")
    )
    names = {int(numbers[image]): file.partition("/")[0] for image, file in files.items()}
    train, test = (
        [
            Example(str(root / "images" / file), names[int(numbers[image])])
            for image, file in files.items()
            if trains[image] == flag
        ]
        for flag in "10"
    )
    return DataSet(train, test, [names[number] for number in sorted(names)])


def _domainnet(store: Store) -> DataSet:
    splits: dict[str, list[Example]] = {"train": [], "test": []}
    names = {}
    for domain in DOMAINS:
        root = store.folder(REMOTES[f"{domain}.zip"])
        for split, examples in splits.items():
            for path, number in _pairs(store.file(REMOTES[f"{domain}_{split}.txt"])):
                _, names[int(number)], file = path.split("/")
                name = names[int(number)]
                examples.append(Example(str(root / name / file), name, domain))
    return DataSet(splits["train"], splits["test"], [names[at] for at in sorted(names)], DOMAINS)


def _digits(store: Store) -> DataSet:
    def write(folder: Path) -> None:
        for name, images in digit_images().items():
            write_images(images[:-TEST_DIGITS], folder / "train" / name)
            write_images(images[-TEST_DIGITS:], folder / "test" / name)
        (folder / "order.txt").write_text("\n".join(NAMES))

    return read_folder(str(store.made("images", write)), by_domain=False)


def _pairs(file: Path) -> list[tuple[str, str]]:
    lines = (line.rsplit(maxsplit=1) for line in file.read_text().splitlines() if line.strip())
    return [(first, second) for first, second in lines]


class Named(NamedTuple):
    title: str
    read: Callable[[Store], DataSet]
    # Its size, for a dry run, which downloads nothing. DomainNet's is rounded.
    classes: int
    train: int
    test: int
    domains: int = 1


NAMED = {
    "cifar100": Named("CIFAR-100", _cifar100, 100, 50_000, 10_000),
    "imagenet-r": Named("ImageNet-R", _imagenet_r, 200, 24_000, 6_000),
    "cub200": Named("CUB-200", _cub200, 200, 5_994, 5_794),
    "domainnet": Named("DomainNet", _domainnet, 345, 289_000, 125_000, len(DOMAINS)),
    "digits": Named("Handwritten digits", _digits, 10, 1_297, 500),
}
