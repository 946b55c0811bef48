"""Data sets as files with labels: from a folder, a list, or a public set's published layout."""

import logging
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from everlearn.bench.downloads import REMOTES, DataStore
from everlearn.bench.files import digest
from everlearn.errors import AmbiguousFolder, EverlearnError, cause_of, needing
from everlearn.images.checking import report_skipped
from everlearn.images.files import existing_path, subfolders
from everlearn.images.find import find_labelled
from everlearn.images.list_formats import read_text
from everlearn.names import class_name
from everlearn.results import OnProgress
from everlearn.runtime.random import Key

HELD_OUT = 0.2
# Every seed of a sweep gets the same images, so that seeds can be compared.
SPLIT_KEY = Key(0, 0)

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    path: str
    label: str
    domain: str = ""


@dataclass(frozen=True)
class DataSet:
    train: list[Sample]
    test: list[Sample]
    classes: list[str]
    domains: Sequence[str] = ()
    """Both in the order that they are taught."""


def read_folder(data: str, *, by_domain: bool, encoding: str | None = None) -> DataSet:
    """With `train/` and `test/`, or to be split here. By domain, classes lie one level down."""
    root = existing_path(data).absolute()
    splits = {each.name.lower(): each for each in subfolders(root)} if root.is_dir() else {}

    def examples(top: Path) -> list[Sample]:
        places = {each.name: each for each in subfolders(top)} if by_domain else {"": top}
        try:
            found = {domain: find_labelled(at, encoding=encoding) for domain, at in places.items()}
        except AmbiguousFolder as error:  # whose patterns name no data set
            raise EverlearnError(f"{error.cause} Give a list of the images.") from error
        for each in found.values():
            if each.skipped:
                report_skipped(each.skipped, len(each.images) + len(each.skipped), strict=False)
        return [
            Sample(str(file), label, domain and class_name(domain))
            for domain, each in found.items()
            for file, label in zip(each.images, each.labels, strict=True)
        ]

    if splits.keys() >= {"train", "test"}:
        train, test = examples(splits["train"]), examples(splits["test"])
    else:
        train, test = held_out(examples(root), "test")
    classes = list(dict.fromkeys(each.label for each in train))
    if untaught := {each.label for each in test}.difference(classes):
        log.warning("Left out classes that have only test images: %s.", ", ".join(sorted(untaught)))
    if not by_domain:
        return DataSet(train, test, _ordered(classes, root / "order.txt", encoding))
    domains = list(dict.fromkeys(each.domain for each in train))
    return DataSet(train, test, classes, _ordered(domains, root / "order.txt", encoding))


def held_out(examples: Sequence[Sample], purpose: str) -> tuple[list[Sample], list[Sample]]:
    """The rest, and a fifth of each class: at least one, unless that is all."""
    held = {
        place
        for group in _shuffled_classes(examples, purpose)
        for place in group[: max(round(HELD_OUT * len(group)), min(1, len(group) - 1))]
    }
    rest = [each for place, each in enumerate(examples) if place not in held]
    return rest, [examples[place] for place in sorted(held)]


def limited(examples: list[Sample], most: int | None) -> list[Sample]:
    """A smaller limit's images are among a larger one's."""
    if most is None:
        return examples
    kept = (place for group in _shuffled_classes(examples, "limit") for place in group[:most])
    return [examples[place] for place in sorted(kept)]


def _shuffled_classes(examples: Sequence[Sample], purpose: str) -> Iterable[list[int]]:
    """The places of each class's images in each domain."""
    groups = defaultdict(list)
    for place, each in enumerate(examples):
        groups[each.label, each.domain].append(place)
    return (
        SPLIT_KEY.rng(f"{purpose} {name}").permutation(places).tolist()
        for name, places in groups.items()
    )


def _ordered(names: list[str], file: Path, encoding: str | None) -> list[str]:
    if not file.is_file():
        return names
    lines = (line.strip() for line in read_text(file, encoding).splitlines())
    order = [class_name(line) for line in lines if line]
    faults = {
        "names {!r}, which has no training images": sorted(set(order) - set(names)),
        "lacks {!r}": sorted(set(names) - set(order)),
        "names {!r} twice": [name for at, name in enumerate(order) if name in order[:at]],
    }
    for fault, found in faults.items():
        if found:
            raise EverlearnError(
                f"{file} {fault.format(found[0])}. Give each folder's name once, on a line of its "
                "own."
            )
    return order


NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def digit_images() -> dict[str, np.ndarray]:
    """By name. They are ordered by writer, so the two ends are in different hands."""
    with needing("bench", "The set of digits"):
        from sklearn.datasets import load_digits
    digits = load_digits()
    ink = (255 - digits.images * 255 / 16).round().astype(np.uint8)
    return {name: ink[digits.target == digit] for digit, name in enumerate(NAMES)}


def write_images(images: np.ndarray, folder: Path) -> None:
    """Numbered so that they sort in this order."""
    folder.mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number:03}.png")


SIDE = 32
# All that the published pickles name. Anything else in one could run a program.
HARMLESS = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
}


class _Restricted(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in HARMLESS:
            raise ValueError(f"it holds a {module}.{name}")
        return HARMLESS[module, name]


def write_cifar(source: Path, folder: Path) -> None:
    read = _binary if (source / "train.bin").exists() else _pickled
    for split in ("train", "test"):
        names, labels, pixels = read(source, split)
        if not all(map(str.isidentifier, names)) or labels.max() >= len(names):
            raise ValueError("its class names are not CIFAR-100's")
        images = pixels.reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1)
        for number, name in enumerate(names):
            write_images(images[labels == number], folder / split / name)
    (folder / "order.txt").write_text("\n".join(names))


def _binary(source: Path, split: str) -> tuple[list[str], np.ndarray, np.ndarray]:
    records = np.fromfile(source / f"{split}.bin", np.uint8).reshape(-1, 2 + 3 * SIDE**2)
    return (source / "fine_label_names.txt").read_text().split(), records[:, 1], records[:, 2:]


def _pickled(source: Path, split: str) -> tuple[list[str], np.ndarray, np.ndarray]:
    def load(name: str) -> Any:
        with (source / name).open("rb") as file:
            return _Restricted(file, encoding="latin1").load()

    batch = load(split)
    return load("meta")["fine_label_names"], np.array(batch["fine_labels"]), batch["data"]


# The five of the OS-Prompt paper, in its order.
DOMAINS = ("clipart", "real", "infograph", "sketch", "painting")
TEST_DIGITS = 50


def read_public_set(name: str, copy: str | None, progress: OnProgress) -> DataSet:
    store = DataStore(name, copy, progress)
    try:
        return PUBLIC_SETS[name].read(store)
    except (OSError, ValueError, LookupError, TypeError, EOFError, pickle.PickleError) as error:
        where = getattr(error, "filename", None) or copy or store.cache
        raise EverlearnError(
            f"Cannot read {name} at {where}: {cause_of(error)}. It must be as it was published."
        ) from error


def _cifar100(store: DataStore) -> DataSet:
    if store.copy and (store.copy / "train").is_dir():  # as image files
        data = read_folder(str(store.copy), by_domain=False)
        if (sizes := (len(data.classes), len(data.train), len(data.test))) != PUBLIC_SETS[
            "cifar100"
        ][2:5]:
            raise ValueError(
                "it has {} classes, with {} training and {} test images".format(*sizes)
            )
        return data
    source = store.folder(REMOTES["cifar-100-binary.tar.gz"], REMOTES["cifar-100-python.tar.gz"])
    files = [(str(each), each.stat().st_size) for each in sorted(source.glob("t*"))]
    folder = store.made(f"images-{digest(files)}", partial(write_cifar, source))
    return read_folder(str(folder), by_domain=False)


def _imagenet_r(store: DataStore) -> DataSet:
    root, numbers = store.folder(REMOTES["imagenet-r.tar"]), {}

    def split(name: str) -> list[Sample]:
        # Two flat lists of YAML, which need no parser.
        text = store.file(REMOTES[f"imagenet-r_{name}.yaml"]).read_text()
        paths, targets = (part.split()[1::2] for part in text[len("data:") :].split("targets:"))
        examples = []
        for path, target in zip(paths, targets, strict=True):
            synset, file = PurePosixPath(path).parts[-2:]
            numbers[synset] = int(target)  # which are not in WordNet's order
            examples.append(Sample(str(root / synset / file), synset))
        return examples

    return DataSet(split("train"), split("test"), sorted(numbers, key=numbers.__getitem__))


def _cub200(store: DataStore) -> DataSet:
    root = store.folder(REMOTES["CUB_200_2011.tgz"])
    files, numbers, trains = (
        dict(_pairs(root / f"{name}.txt"))
        for name in ("images", "image_class_labels", "train_test_split")
    )
    names = {int(numbers[image]): file.partition("/")[0] for image, file in files.items()}
    train, test = (
        [
            Sample(str(root / "images" / file), names[int(numbers[image])])
            for image, file in files.items()
            if trains[image] == flag
        ]
        for flag in "10"
    )
    return DataSet(train, test, [names[number] for number in sorted(names)])


def _domainnet(store: DataStore) -> DataSet:
    splits: dict[str, list[Sample]] = {"train": [], "test": []}
    names = {}
    for domain in DOMAINS:
        root = store.folder(REMOTES[f"{domain}.zip"])
        for split, examples in splits.items():
            for path, number in _pairs(store.file(REMOTES[f"{domain}_{split}.txt"])):
                _, names[int(number)], file = path.split("/")
                name = names[int(number)]
                examples.append(Sample(str(root / name / file), name, domain))
    return DataSet(splits["train"], splits["test"], [names[at] for at in sorted(names)], DOMAINS)


def _digits(store: DataStore) -> DataSet:
    def write(folder: Path) -> None:
        for name, images in digit_images().items():
            write_images(images[:-TEST_DIGITS], folder / "train" / name)
            write_images(images[-TEST_DIGITS:], folder / "test" / name)
        (folder / "order.txt").write_text("\n".join(NAMES))

    return read_folder(str(store.made("images", write)), by_domain=False)


def _pairs(file: Path) -> list[tuple[str, str]]:
    lines = (line.rsplit(maxsplit=1) for line in file.read_text().splitlines() if line.strip())
    return [(first, second) for first, second in lines]


class PublicSet(NamedTuple):
    title: str
    read: Callable[[DataStore], DataSet]
    # Its size, for a dry run, which downloads nothing. DomainNet's is rounded.
    classes: int
    train: int
    test: int
    domains: int = 1


PUBLIC_SETS = {
    "cifar100": PublicSet("CIFAR-100", _cifar100, 100, 50_000, 10_000),
    "imagenet-r": PublicSet("ImageNet-R", _imagenet_r, 200, 24_000, 6_000),
    "cub200": PublicSet("CUB-200", _cub200, 200, 5_994, 5_794),
    "domainnet": PublicSet("DomainNet", _domainnet, 345, 289_000, 125_000, len(DOMAINS)),
    "digits": PublicSet("Handwritten digits", _digits, 10, 1_297, 500),
}
