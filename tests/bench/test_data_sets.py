"""The public sets' real loaders, on small files in their layouts from a server on loopback."""

import hashlib
import io
import os
import pickle
import re
import tarfile
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pooch
import pytest
from helpers.pictures import tinted
from PIL import Image

from everlearn import EverlearnError, SettingError
from everlearn.bench.datasets import DOMAINS, PUBLIC_SETS, read_data, write_images
from everlearn.bench.downloads import REMOTES
from everlearn.bench.records import DataProtocol
from everlearn.bench.tasks import split_into_tasks
from everlearn.results import no_progress

PIXELS = np.random.default_rng(0).integers(256, size=(4, 3072), dtype=np.uint8)
LABELS = [1, 0, 0, 1]


def packed(name, files):
    content = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(content, "w") as archive:
            for path, data in files.items():
                archive.writestr(path, data)
    else:
        with tarfile.open(fileobj=content, mode="w" if name.endswith("tar") else "w:gz") as archive:
            for path, data in files.items():
                (member := tarfile.TarInfo(path)).size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def as_python_2_pickles(batch):
    text = pickle.dumps(batch, protocol=3)
    return text.replace(b"numpy._core.multiarray", b"numpy.core.multiarray")


def published():
    records = np.column_stack([[9] * 4, LABELS, PIXELS]).astype(np.uint8)
    binary = {"train.bin": records.tobytes(), "test.bin": records[:2].tobytes()}
    binary["fine_label_names.txt"] = b"pear\napple\n\n"
    batches = {
        "train": {"data": PIXELS, "fine_labels": LABELS},
        "test": {"data": PIXELS[:2], "fine_labels": LABELS[:2]},
        "meta": {"fine_label_names": ["pear", "apple"]},
    }
    birds = ["001.Tern/a.jpg", "002.Auk/b.jpg", "001.Tern/c.jpg", "002.Auk/d.jpg"]
    cub = {f"images/{file}": b"." for file in birds} | {
        "images.txt": "".join(f"{at} {file}\n" for at, file in enumerate(birds, 1)).encode(),
        "image_class_labels.txt": b"4 2\n3 1\n2 2\n1 1\n",
        "train_test_split.txt": b"1 0\n2 1\n3 1\n4 0\n",
    }
    synsets = ("n01443537", "n09")
    archives = {
        "cifar-100-binary.tar.gz": binary,
        "cifar-100-python.tar.gz": {name: as_python_2_pickles(of) for name, of in batches.items()},
        "imagenet-r.tar": {
            f"{of}/{name}.jpg": b"." for of in synsets for name in ("train", "test")
        },
        "CUB_200_2011.tgz": cub,
    }
    files = {}
    for split in ("train", "test"):
        paths = "".join(f"- data/imagenet-r/{each}/{split}.jpg\n" for each in synsets)
        files[f"imagenet-r_{split}.yaml"] = f"data:\n{paths}targets:\n- 1\n- 0\n".encode()
        for domain in DOMAINS:
            lines = f"{domain}/axe/{split}.jpg 1\n{domain}/zebra/{split}.jpg 0\n"
            files[f"{domain}_{split}.txt"] = lines.encode()
            images = {f"{name}/{split}.jpg": b"." for name in ("axe", "zebra")}
            archives.setdefault(f"{domain}.zip", {}).update(images)
    for name, inside in archives.items():
        folder = REMOTES[name].folder
        files[name] = packed(name, {f"{folder}/{path}": data for path, data in inside.items()})
    return files


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The folder that every set is served from. Its `asked` file lists the requests."""
    (folder := tmp_path / "host").mkdir()
    (folder / "asked").touch()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            with (folder / "asked").open("a") as asked:
                print(self.path, file=asked)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        files = published()
        assert files.keys() == REMOTES.keys()
        for name, data in files.items():
            (folder / name).write_bytes(data)
            url, digest = f"http://127.0.0.1:{server.server_port}/{name}", hashlib.sha256(data)
            local = replace(REMOTES[name], url=url, checksum=f"sha256:{digest.hexdigest()}")
            monkeypatch.setitem(REMOTES, name, local)
        monkeypatch.setenv("EVERLEARN_DATA", str(tmp_path / "cache"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield folder
        server.shutdown()


def read(name, progress=no_progress, **options):
    return read_data(DataProtocol(str(name), **options), progress)


def tasks(name, seed=0, **options):
    return split_into_tasks(read(name, **options), DataProtocol(str(name), **options), seed)


def classes(found):
    return [list(dict.fromkeys(each.label for each in task.train)) for task in found]


@pytest.mark.parametrize(
    ("name", "order", "train", "test"),
    [
        ("cifar100", ["pear", "apple"], "apple/000.png", "apple/000.png"),
        ("imagenet-r", ["n09", "n01443537"], "n01443537/train.jpg", "n01443537/test.jpg"),
        ("cub200", ["001.Tern", "002.Auk"], "002.Auk/b.jpg", "001.Tern/a.jpg"),
        ("domainnet", ["zebra", "axe"], "clipart/axe/train.jpg", "clipart/axe/test.jpg"),
    ],
)
def test_a_set_is_downloaded_once_and_read_in_its_own_order(host, name, order, train, test):
    steps = []
    data = read(name, lambda *step: steps.append(step))
    assert data.classes == order
    assert (Path(data.train[0].path).match(train), Path(data.test[0].path).match(test)) == (1, 1)
    assert all(Path(each.path).parent.name == each.label for each in data.train + data.test)
    assert all(Path(each.path).is_file() for each in data.train + data.test)
    assert steps[-1][1] == steps[-1][2] > 0
    asked = (host / "asked").read_text()
    assert (read(name), (host / "asked").read_text()) == (data, asked)


@pytest.mark.parametrize("layout", ["binary", "python"])
@pytest.mark.parametrize("form", ["archive", "beside", "unpacked", "renamed"])
def test_cifar_is_read_from_any_copy_pixel_for_pixel(host, layout, form, tmp_path):
    (copy := tmp_path / "copy").mkdir()
    archive = (host / f"cifar-100-{layout}.tar.gz").rename(copy / f"cifar-100-{layout}.tar.gz")
    if form in ("unpacked", "renamed"):
        pooch.Untar(extract_dir=str(copy))(str(archive), "download", None)
        archive.unlink()
    if form == "renamed":
        copy = (copy / f"cifar-100-{layout}").rename(tmp_path / "mine")
    before = sorted(copy.rglob("*"))
    data = read("cifar100", copy=str(archive if form == "archive" else copy))
    pixels = [np.asarray(Image.open(each.path)).transpose(2, 0, 1).ravel() for each in data.train]
    assert np.array_equal(pixels, PIXELS[[0, 3, 1, 2]])
    assert ((host / "asked").read_text(), sorted(copy.rglob("*"))) == ("", before)


def test_a_pickle_cannot_run_a_program(host, tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for name in ("train", "meta"):
        (tmp_path / name).write_bytes(pickle.dumps(Hostile()))
    with pytest.raises(EverlearnError, match="mkdir"):
        read("cifar100", copy=str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_wrong_or_missing_download_leaves_nothing_and_can_be_tried_again(host, tmp_path):
    file, whole = host / "CUB_200_2011.tgz", (host / "CUB_200_2011.tgz").read_bytes()
    file.write_bytes(whole[:-9])
    with pytest.raises(EverlearnError, match="published checksum"):
        read("cub200", copy=str(host))
    for reason in ("hash", "404"):
        with pytest.raises(EverlearnError, match=f"{reason}.*--copy"):
            read("cub200")
        file.unlink(missing_ok=True)
    with pytest.raises(EverlearnError, match="There is no CUB_200_2011/"):
        read("cub200", copy=str(host))
    assert {each.suffix for each in (tmp_path / "cache" / "cub200").iterdir()} == {".lock"}
    file.write_bytes(whole)
    assert len(read("cub200").train) == 2


@pytest.mark.parametrize("given", ["copy", "download"])
@pytest.mark.parametrize(
    ("name", "file"), [("cub200", "CUB_200_2011.tgz"), ("domainnet", "clipart.zip")]
)
def test_only_the_published_archive_is_unpacked(host, name, file, given, tmp_path):
    """The checksum is all that keeps an archive's members inside their folder."""
    (host / file).write_bytes(packed(file, {"../out": b".", str(tmp_path / "out"): b"."}))
    with pytest.raises(EverlearnError, match="published checksum" if given == "copy" else "hash"):
        read(name, copy=str(host) if given == "copy" else None)
    assert not list(tmp_path.rglob("out"))


def test_every_download_has_a_checksum():
    for remote in REMOTES.values():
        assert re.fullmatch(r"md5:[0-9a-f]{32}|sha256:[0-9a-f]{64}", remote.checksum)


def test_domainnet_goes_by_class_or_by_domain(host):
    assert classes(tasks("domainnet", tasks=2)) == [["zebra"], ["axe"]]
    by_domain = tasks("domainnet", by="domain")
    assert [{each.domain for each in task.test} for task in by_domain] == [{d} for d in DOMAINS]
    with pytest.raises(SettingError, match="no domains"):
        read("cub200", by="domain")


def test_the_digits_are_as_many_as_a_dry_run_is_told(host):
    data = read("digits")
    told = PUBLIC_SETS["digits"]
    assert len(data.classes) == told.classes
    assert (len(data.train), len(data.test)) == (told.train, told.test)
    assert classes(tasks("digits"))[:2] == [["zero", "one"], ["two", "three"]]


def test_classes_need_not_divide_evenly(data_set):
    assert classes(tasks(data_set, tasks=2)) == [["c0", "c1", "c2"], ["c3", "c4"]]
    assert classes(tasks(data_set, tasks=3, classes=4, stop_after=2)) == [["c0", "c1"], ["c2"]]
    with pytest.raises(SettingError, match="--tasks 2 or fewer"):
        tasks(data_set, tasks=6)


def test_seeds_shuffle_classes_as_in_the_os_prompt_program(tmp_path):
    (tmp_path / "list.csv").write_text("".join(f"{at}.png,{at // 2}\n" for at in range(200)))
    for seed, first in enumerate([["0", "1", "2", "3", "4"], ["53", "37", "65", "51", "4"]]):
        assert classes(tasks(tmp_path / "list.csv", seed, tasks=20, shuffle=True))[0] == first


def test_validation_and_limits_never_touch_the_test_images(data_set):
    whole, held = read(data_set), read(data_set, validation=True)
    assert (sorted(held.train + held.test), len(held.test)) == (sorted(whole.train), 5)
    two, three = (read(data_set, images=count, test_images=1) for count in (2, 3))
    assert (len(two.train), len(two.test), set(two.train) < set(three.train)) == (10, 5, True)
    unsplit = read(data_set / "train")
    assert (sorted(unsplit.train + unsplit.test), len(unsplit.test)) == (sorted(whole.train), 5)


@pytest.mark.parametrize(
    ("order", "outcome"),
    [
        ("\ufeffnight sky\r\n\r\nday \r\n", ["night sky", "day"]),
        ("day", "lacks 'night sky'"),
        ("day\nnight sky\nday", "'day' twice"),
        ("day\nnight sky\ndusk", "'dusk', which has no"),
    ],
)
def test_domain_folders_follow_their_order(order, outcome, tmp_path):
    for domain in ("day", "night sky"):
        for name in "ab":
            write_images(tinted([0], 2)[0], tmp_path / domain / name)
    (tmp_path / "order.txt").write_bytes(order.encode())
    if isinstance(outcome, str):
        with pytest.raises(EverlearnError, match=outcome):
            tasks(tmp_path, by="domain")
    else:
        found = tasks(tmp_path, by="domain")
        assert [task.test[0].domain for task in found] == outcome
        assert classes(found) == [["a", "b"]] * 2
