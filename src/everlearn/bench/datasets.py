"""Data sets as files with labels: from a folder, a list, or a public set's published layout."""

import logging
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from everlearn.bench.downloads import REMOTES, DataStore
from everlearn.bench.files import json_digest
from everlearn.bench.records import DataProtocol
from everlearn.errors import AmbiguousFolder, EverlearnError, cause_of, needing, require
from everlearn.images.checking import report_skipped
from everlearn.images.files import existing_path, subfolders
from everlearn.images.find import find_labelled
from everlearn.images.list_formats import read_text
from everlearn.names import class_name
from everlearn.results import OnProgress
from everlearn.runtime.random import Key

HELD_OUT_SHARE = 0.2
# Every seed of a sweep gets the same images, so that seeds can be compared.
SPLIT_KEY = Key(0, 0)

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    path: str
    label: str
    domain: str = ""


@dataclass(frozen=True)
class DataSet:
    """Its classes and domains are in the order that they are taught."""

    train: list[Sample]
    test: list[Sample]
    classes: list[str]
    domains: Sequence[str] = ()


def read_data(protocol: DataProtocol, progress: OnProgress) -> DataSet:
    """The images that the protocol uses. They are the same for every seed."""
    if protocol.data in PUBLIC_SETS:
        data = _read_public_set(protocol, progress)
    elif Path(protocol.data).exists():
        by_domain = protocol.by == "domain"
        data = _read_folder(protocol.data, by_domain=by_domain, encoding=protocol.encoding)
    else:
        raise EverlearnError(
            f"There is no data at {protocol.data!r}. Give a folder, or one of: "
            f"{', '.join(PUBLIC_SETS)}."
        )
    train, test = data.train, data.test
    if protocol.validation:
        train, test = _hold_out(train, "validation")
    classes = data.classes[: protocol.classes]
    return DataSet(
        train=_subset(train, set(classes), protocol.images),
        test=_subset(test, set(classes), protocol.test_images),
        classes=classes,
        domains=data.domains,
    )


def describe_data(protocol: DataProtocol) -> str:
    """The data's name with every option that limits or splits it, for a table's heading."""
    name = protocol.data
    parts = [PUBLIC_SETS[name].title if name in PUBLIC_SETS else Path(name).name]
    if protocol.classes:
        parts.append(f"the first {protocol.classes} classes")
    if protocol.images:
        parts.append(f"up to {protocol.images} training images a class")
    if protocol.test_images:
        parts.append(f"up to {protocol.test_images} test images a class")
    if protocol.validation:
        parts.append("validation images")
    if protocol.tasks:
        parts.append("one task" if protocol.tasks == 1 else f"{protocol.tasks} tasks")
    if protocol.by == "domain":
        parts.append("by domain")
    if protocol.stop_after:
        parts.append(f"stopped after task {protocol.stop_after}")
    return ", ".join(parts)


def _hold_out(samples: Sequence[Sample], purpose: str) -> tuple[list[Sample], list[Sample]]:
    """The samples that stay, and a fifth of each class: at least one, unless that is all."""
    held: set[int] = set()
    for indices in _shuffled_classes(samples, purpose):
        at_least = 1 if len(indices) > 1 else 0
        held.update(indices[: max(round(HELD_OUT_SHARE * len(indices)), at_least)])
    rest = [sample for index, sample in enumerate(samples) if index not in held]
    return rest, [samples[index] for index in sorted(held)]


def _subset(samples: list[Sample], classes: set[str], limit: int | None) -> list[Sample]:
    """Up to `limit` samples of each of these classes. A larger limit keeps a smaller one's."""
    samples = [sample for sample in samples if sample.label in classes]
    if limit is None:
        return samples
    kept = [index for indices in _shuffled_classes(samples, "limit") for index in indices[:limit]]
    return [samples[index] for index in sorted(kept)]


def _shuffled_classes(samples: Sequence[Sample], purpose: str) -> Iterator[list[int]]:
    """For each class in each domain, the indices of its samples in a fixed random order."""
    groups = defaultdict(list)
    for index, sample in enumerate(samples):
        groups[sample.label, sample.domain].append(index)
    for group, indices in groups.items():
        yield SPLIT_KEY.rng(f"{purpose} {group}").permutation(indices).tolist()


# The user's own folders and lists


def _read_folder(
    data: str | Path, *, by_domain: bool = False, encoding: str | None = None
) -> DataSet:
    """A folder with `train/` and `test/`, or any other folder or list, which is split here."""
    root = existing_path(str(data)).absolute()
    splits = {folder.name.lower(): folder for folder in subfolders(root)} if root.is_dir() else {}
    find = partial(_find_samples, by_domain=by_domain, encoding=encoding)
    if "train" in splits and "test" in splits:
        train, test = find(splits["train"]), find(splits["test"])
    else:
        train, test = _hold_out(find(root), "test")

    classes = list(dict.fromkeys(sample.label for sample in train))
    if untaught := {sample.label for sample in test}.difference(classes):
        log.warning("Left out classes that have only test images: %s.", ", ".join(sorted(untaught)))
    if not by_domain:
        return DataSet(train, test, _ordered(classes, root / "order.txt", encoding))
    domains = list(dict.fromkeys(sample.domain for sample in train))
    return DataSet(train, test, classes, _ordered(domains, root / "order.txt", encoding))


def _find_samples(top: Path, *, by_domain: bool, encoding: str | None) -> list[Sample]:
    """The labelled images under `top`. By domain, each of its folders holds a domain's classes."""
    places = {folder.name: folder for folder in subfolders(top)} if by_domain else {"": top}
    try:
        found = {name: find_labelled(place, encoding=encoding) for name, place in places.items()}
    except AmbiguousFolder as error:  # its usual advice is a pattern, which `bench` does not take
        raise EverlearnError(f"{error.cause} Give a list of the images.") from error
    for labelled in found.values():
        if labelled.skipped:
            total = len(labelled.images) + len(labelled.skipped)
            report_skipped(labelled.skipped, total, strict=False)
    return [
        Sample(str(file), label, class_name(name) if by_domain else "")
        for name, labelled in found.items()
        for file, label in zip(labelled.images, labelled.labels, strict=True)
    ]


def _ordered(names: list[str], file: Path, encoding: str | None) -> list[str]:
    """The names in the order of the file's lines, if there is such a file."""
    if not file.is_file():
        return names
    lines = (line.strip() for line in read_text(file, encoding).splitlines())
    order = [class_name(line) for line in lines if line]
    if extra := set(order) - set(names):
        fault = f"names {min(extra)!r}, which has no training images"
    elif missing := set(names) - set(order):
        fault = f"lacks {min(missing)!r}"
    elif repeated := [name for index, name in enumerate(order) if name in order[:index]]:
        fault = f"names {repeated[0]!r} twice"
    else:
        return order
    raise EverlearnError(f"{file} {fault}. Give each folder's name once, on a line of its own.")


def write_images(images: np.ndarray, folder: Path) -> None:
    """Write the images into a new folder as numbered PNG files."""
    folder.mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number:03}.png")


# The public sets

# The five domains of the OS-Prompt paper, in its order.
DOMAINS = ("clipart", "real", "infograph", "sketch", "painting")
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
TEST_IMAGES_A_DIGIT = 50
CIFAR_SIDE = 32
# All that CIFAR-100's published pickles name. Anything else in a pickle could run a program.
CIFAR_GLOBALS = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
}


def _read_public_set(protocol: DataProtocol, progress: OnProgress) -> DataSet:
    name = protocol.data
    if protocol.by == "domain":
        require(PUBLIC_SETS[name].domains > 1, f"{name} has no domains. Use --by class.")
    store = DataStore(name, protocol.copy, progress)
    try:
        return PUBLIC_SETS[name].read(store)
    except (OSError, ValueError, LookupError, TypeError, EOFError, pickle.PickleError) as error:
        where = getattr(error, "filename", None) or protocol.copy or store.cache
        raise EverlearnError(
            f"Cannot read {name} at {where}: {cause_of(error)}. It must be as it was published."
        ) from error


def _read_cifar100(store: DataStore) -> DataSet:
    """From a copy as image files, or from a published archive, which is written out as those."""
    if store.copy and (store.copy / "train").is_dir():
        data = _read_folder(store.copy)
        classes, train, test = len(data.classes), len(data.train), len(data.test)
        published = PUBLIC_SETS["cifar100"]
        if (classes, train, test) != (published.classes, published.train, published.test):
            raise ValueError(
                f"it has {classes} classes, with {train} training and {test} test images"
            )
        return data
    source = store.folder(REMOTES["cifar-100-binary.tar.gz"], REMOTES["cifar-100-python.tar.gz"])
    sizes = [(str(file), file.stat().st_size) for file in sorted(source.glob("t*"))]  # train, test
    folder = store.make_once(f"images-{json_digest(sizes)}", partial(_write_cifar, source))
    return _read_folder(folder)


def _write_cifar(source: Path, folder: Path) -> None:
    read_split = _binary_cifar if (source / "train.bin").exists() else _pickled_cifar
    for split in ("train", "test"):
        names, labels, pixels = read_split(source, split)
        if not all(map(str.isidentifier, names)) or labels.max() >= len(names):
            raise ValueError("its class names are not CIFAR-100's")
        images = pixels.reshape(-1, 3, CIFAR_SIDE, CIFAR_SIDE).transpose(0, 2, 3, 1)
        for number, name in enumerate(names):
            write_images(images[labels == number], folder / split / name)
    (folder / "order.txt").write_text("\n".join(names))


def _binary_cifar(source: Path, split: str) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The class names, labels and pixels. A record is a coarse label, a fine one, and pixels."""
    records = np.fromfile(source / f"{split}.bin", np.uint8).reshape(-1, 2 + 3 * CIFAR_SIDE**2)
    names = (source / "fine_label_names.txt").read_text().split()
    return names, records[:, 1], records[:, 2:]


def _pickled_cifar(source: Path, split: str) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The class names, labels and pixels."""

    def load(name: str) -> Any:
        with (source / name).open("rb") as file:
            return _ArrayUnpickler(file, encoding="latin1").load()

    batch = load(split)
    return load("meta")["fine_label_names"], np.array(batch["fine_labels"]), batch["data"]


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in CIFAR_GLOBALS:
            raise ValueError(f"it holds a {module}.{name}")
        return CIFAR_GLOBALS[module, name]


def _read_imagenet_r(store: DataStore) -> DataSet:
    root = store.folder(REMOTES["imagenet-r.tar"])
    splits: dict[str, list[Sample]] = {"train": [], "test": []}
    class_numbers = {}  # the split's own, which are not in WordNet's order
    for split, samples in splits.items():
        # The YAML is two flat lists, `data` and `targets`, of lines such as "- ITEM".
        text = store.file(REMOTES[f"imagenet-r_{split}.yaml"]).read_text()
        paths, targets = (part.split()[1::2] for part in text[len("data:") :].split("targets:"))
        for path, target in zip(paths, targets, strict=True):
            synset, file = PurePosixPath(path).parts[-2:]
            class_numbers[synset] = int(target)
            samples.append(Sample(str(root / synset / file), synset))
    classes = sorted(class_numbers, key=lambda synset: class_numbers[synset])
    return DataSet(splits["train"], splits["test"], classes)


def _read_cub200(store: DataStore) -> DataSet:
    root = store.folder(REMOTES["CUB_200_2011.tgz"])
    files = dict(_read_pairs(root / "images.txt"))
    class_numbers = dict(_read_pairs(root / "image_class_labels.txt"))
    is_training = dict(_read_pairs(root / "train_test_split.txt"))
    names = {int(class_numbers[image]): file.partition("/")[0] for image, file in files.items()}

    def samples(flag: str) -> list[Sample]:
        return [
            Sample(str(root / "images" / file), names[int(class_numbers[image])])
            for image, file in files.items()
            if is_training[image] == flag
        ]

    return DataSet(samples("1"), samples("0"), [names[number] for number in sorted(names)])


def _read_domainnet(store: DataStore) -> DataSet:
    splits: dict[str, list[Sample]] = {"train": [], "test": []}
    names = {}
    for domain in DOMAINS:
        root = store.folder(REMOTES[f"{domain}.zip"])
        for split, samples in splits.items():
            for path, number in _read_pairs(store.file(REMOTES[f"{domain}_{split}.txt"])):
                _, name, file = path.split("/")
                names[int(number)] = name
                samples.append(Sample(str(root / name / file), name, domain))
    classes = [names[number] for number in sorted(names)]
    return DataSet(splits["train"], splits["test"], classes, DOMAINS)


def _read_pairs(file: Path) -> list[tuple[str, str]]:
    """The lines of a file, each split at its last space."""
    lines = (line.rsplit(maxsplit=1) for line in file.read_text().splitlines() if line.strip())
    return [(first, second) for first, second in lines]


def digit_images() -> dict[str, np.ndarray]:
    """scikit-learn's handwritten digits (Alpaydin and Kaynak, 1998), by name.

    They are ordered by writer, so the first and the last images are in different hands.
    """
    with needing("bench", "The set of digits"):
        from sklearn.datasets import load_digits
    digits = load_digits()
    images = (255 - digits.images * 255 / 16).round().astype(np.uint8)
    return {name: images[digits.target == digit] for digit, name in enumerate(DIGITS)}


def _read_digits(store: DataStore) -> DataSet:
    def write(folder: Path) -> None:
        for name, images in digit_images().items():
            write_images(images[:-TEST_IMAGES_A_DIGIT], folder / "train" / name)
            write_images(images[-TEST_IMAGES_A_DIGIT:], folder / "test" / name)
        (folder / "order.txt").write_text("\n".join(DIGITS))

    return _read_folder(store.make_once("images", write))


@dataclass(frozen=True)
class PublicSet:
    """A set that has a name here. Its counts let a dry run download nothing."""

    title: str
    read: Callable[[DataStore], DataSet]
    classes: int
    train: int
    test: int
    domains: int = 1


PUBLIC_SETS = {
    "cifar100": PublicSet("CIFAR-100", _read_cifar100, classes=100, train=50_000, test=10_000),
    "imagenet-r": PublicSet("ImageNet-R", _read_imagenet_r, classes=200, train=24_000, test=6_000),
    "cub200": PublicSet("CUB-200", _read_cub200, classes=200, train=5_994, test=5_794),
    "domainnet": PublicSet(  # whose counts of images are rounded
        "DomainNet", _read_domainnet, classes=345, train=289_000, test=125_000, domains=len(DOMAINS)
    ),
    "digits": PublicSet("Handwritten digits", _read_digits, classes=10, train=1_297, test=500),
}
