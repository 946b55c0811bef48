"""The cache of graphs, whatever state it is in."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Barrier

import pytest
from helpers.models import write_backbone
from helpers.pictures import tinted

from everlearn import EverlearnError, Learner
from everlearn.encoders import cache, session
from everlearn.encoders.cache import CACHE_VARIABLE, DRAFT, MOST_GRAPHS, MOST_NOTES, cached, key_of
from everlearn.encoders.checkpoint import Checkpoint
from everlearn.encoders.config import IMAGENET
from everlearn.encoders.encoder import OnnxEncoder
from everlearn.encoders.session import GRAPH, WEIGHTS
from everlearn.encoders.weights import load_weights
from everlearn.runtime.runtime import Runtime

IMAGES = tinted([1, 2], 1)[0]


@pytest.fixture(autouse=True)
def root(monkeypatch, tmp_path):
    """An empty cache. Its graphs keep all but the smallest weights apart, as real ones do."""
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr("everlearn.encoders.builder.LEAST_EXTERNAL_BYTES", 2**13)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """The folders that graphs were written to."""
    folders, write = [], session._write_vit

    def counted(weights, folder, **options):
        folders.append(folder)
        write(weights, folder, **options)

    monkeypatch.setattr(session, "_write_vit", counted)
    return folders


@pytest.fixture
def expected(model, root):
    """The model's answers. They leave one graph and one note in the cache."""
    shutil.rmtree(root, ignore_errors=True)
    return answers(model)


def answers(model):
    return Learner.load(model).predict(IMAGES)


def graphs(root):
    return sorted((root / "graphs").iterdir())


def text_of(name, while_building=lambda: None):
    """A text through the cache, which knows nothing of what its folders hold."""

    def build(folder):
        (folder / "text").write_text(str(name))
        while_building()

    return cached(key_of(name), build=build, load=lambda folder: (folder / "text").read_text())


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_second_use_neither_builds_nor_hashes(model, expected, builds, monkeypatch):
    monkeypatch.delattr(Checkpoint, "sha256")
    assert (answers(model), builds) == (expected, [])


def test_whatever_changes_the_features_has_a_graph_of_its_own(backbone, root):
    usual = load_weights(str(backbone))
    for weights in (
        usual,
        load_weights(str(backbone), 16),
        replace(usual, normalisation=IMAGENET),
        replace(usual, record=replace(usual.record, sha256="other")),
        replace(usual, record=replace(usual.record, antialias=False)),
        replace(usual, shape=replace(usual.shape, pools=usual.shape.pools[:2])),
    ):
        OnnxEncoder.open(weights, Runtime.of(), 0)
    OnnxEncoder.open(usual, Runtime.of(precision="int8"), 0)
    OnnxEncoder.open(usual, Runtime.of(), 2)
    assert len(graphs(root)) == 8


def flip(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 0x40
    path.write_bytes(content)


DAMAGE = {
    "flipped": flip,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", [GRAPH, WEIGHTS, cache.CHECKSUM])
def test_a_damaged_graph_is_built_again_once(model, expected, builds, root, file, damage):
    [folder] = graphs(root)
    DAMAGE[damage](folder / file)
    assert answers(model) == answers(model) == expected
    assert (len(builds), graphs(root)) == (1, [folder])


def test_a_file_in_a_graphs_place_is_replaced(model, expected, builds, root):
    [folder] = graphs(root)
    shutil.rmtree(folder)
    folder.touch()
    assert answers(model) == answers(model) == expected
    assert len(builds) == 1


@pytest.mark.parametrize(
    "note", [b"", b'["/', b"[1]", b'["\xff",null,""]', b'["\\u0000",null,""]', b'[".",null,""]']
)
def test_a_damaged_note_of_a_backbone_is_written_again(model, expected, root, note):
    [file] = (each for each in (root / "backbones").iterdir() if b"[" in each.read_bytes())
    sound = file.read_bytes()
    file.write_bytes(note)
    assert (answers(model), file.read_bytes()) == (expected, sound)


def test_a_new_model_never_takes_a_damaged_or_stale_hash(weights, root, tmp_path):
    def new_hash():
        return Learner(tmp_path / "vit").info().backbone_sha256

    file = write_backbone(tmp_path / "vit", weights) / "model.safetensors"
    right, before = new_hash(), file.stat()
    for note in (root / "backbones").iterdir():
        note.write_bytes(note.read_bytes().replace(right.encode(), right[::-1].encode()))
    assert new_hash() == right

    other = write_backbone(tmp_path / "other", weights | {"norm.bias": weights["norm.bias"] + 1})
    file.write_bytes((other / "model.safetensors").read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would
    assert new_hash() == Learner(other).info().backbone_sha256 != right


def test_the_cache_does_not_vouch_for_weights_that_have_changed(weights, tmp_path):
    Learner(write_backbone(tmp_path / "vit", weights)).save(tmp_path / "model")
    age(tmp_path / "vit" / "model.safetensors", 60)
    Learner.load(tmp_path / "model")
    write_backbone(tmp_path / "vit", weights | {"norm.bias": weights["norm.bias"] + 1})
    with pytest.raises(EverlearnError, match="not the backbone that this model was taught on"):
        Learner.load(tmp_path / "model")


@pytest.mark.parametrize("state", ["whole", "damaged", "empty"])
def test_a_read_only_cache_is_used_if_whole(model, expected, builds, root, state, monkeypatch):
    [folder] = graphs(root)
    if state == "damaged":
        flip(folder / WEIGHTS)
    if state == "empty":
        shutil.rmtree(root)
    before = sorted(root.rglob("*"))

    # Permissions would not stop root, as whom containers run tests.
    def refuse(owner, name, reads=lambda *_, **__: False):
        allowed = getattr(owner, name)

        def call(path, *given, **options):
            writes = str(path).startswith(str(root)) and not reads(*given, **options)
            return (failing(errno.EROFS) if writes else allowed)(path, *given, **options)

        monkeypatch.setattr(owner, name, call)

    for owner, name in [(Path, "mkdir"), (Path, "unlink"), (Path, "rename"), (os, "utime")]:
        refuse(owner, name)
    refuse(Path, "open", reads=lambda mode="r", *_, **__: "r" in mode)
    assert answers(model) == expected
    assert (len(builds), sorted(root.rglob("*"))) == (state != "whole", before)


@pytest.mark.parametrize("place", ["{model}/cache", "~nobody-of-this-name/cache"])
def test_with_no_place_for_a_cache_nothing_is_left_behind(model, expected, place, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, place.format(model=model))
    monkeypatch.chdir(tempfile.gettempdir())
    assert answers(model) == expected
    assert sys.platform == "win32" or not any(Path().iterdir())  # which keeps mapped files


def test_a_full_disk_leaves_no_draft(root):
    steps = iter([failing(errno.ENOSPC), lambda: None])
    assert text_of("a", lambda: next(steps)()) == "a"
    assert graphs(root) == []
    with pytest.raises(EverlearnError, match=f"No space left.*Set {CACHE_VARIABLE}"):
        text_of("a", failing(errno.ENOSPC))


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_build_is_not_tried_again_and_leaves_no_draft(root, error):
    errors = [error]

    def interrupt():
        raise errors.pop()

    with pytest.raises(error):
        text_of("a", interrupt)
    assert graphs(root) == []


def test_builds_of_one_graph_may_overlap(root):
    halfway = Barrier(4, timeout=30)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: text_of("a", halfway.wait), range(4))) == ["a"] * 4
    assert [each.name for each in graphs(root)] == [key_of("a")]


def test_a_build_that_is_overtaken_at_the_last_moment_is_not_repeated(root, monkeypatch):
    builds, rename = [], Path.rename

    def overtaken(draft, folder):
        shutil.copytree(draft, folder)
        return rename(draft, folder)

    monkeypatch.setattr(Path, "rename", overtaken)
    assert text_of("a", lambda: builds.append("a")) == "a"
    assert builds == ["a"]
    assert [each.name for each in graphs(root)] == [key_of("a")]


def test_a_graph_that_another_process_removes_meanwhile_is_cached_again(root, monkeypatch):
    text_of("a")
    [folder], is_whole = graphs(root), cache._is_whole
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_is_whole", lambda at: (is_whole(at), shutil.rmtree(at))[0])
        assert text_of("a") == "a"
    assert text_of("a") == "a"
    assert folder.is_dir()


def test_another_process_is_not_waited_for_or_disturbed(model, expected, root):
    program = """
import sys
from everlearn import Learner
from everlearn.encoders import session

def paused(*given, write=session._write_vit, **options):
    write(*given, **options)
    print("building", flush=True)
    input()

session._write_vit = paused
print(Learner.load(sys.argv[1], device="cpu").classes)
"""
    shutil.rmtree(root)
    command, pipe = [sys.executable, "-c", program, model], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as other:
        assert other.stdout.readline() == "building\n"
        assert answers(model) == expected
        assert len(graphs(root)) == 2
        assert other.communicate("\n")[0] == "['green', 'red']\n"
    assert len(graphs(root)) == 1


def test_only_the_graphs_last_used_are_kept(root):
    for number in range(MOST_GRAPHS):
        text_of(number)
        age(root / "graphs" / key_of(number), 100 - number)
    for name in (0, "a", "b"):
        text_of(name)
    kept = [0, *range(3, MOST_GRAPHS), "a", "b"]
    assert {each.name for each in graphs(root)} == set(map(key_of, kept))


def test_the_draft_of_a_killed_process_is_cleared_in_time(root):
    left, live = (root / "graphs" / f"{DRAFT}{digit * 16}" for digit in "01")
    for draft in (left, live):
        draft.mkdir(parents=True)
    age(left, cache.LONGEST_BUILD_SECONDS + 60)
    text_of("a")
    assert (left.exists(), live.exists()) == (False, True)


def test_the_cache_stays_bounded_and_removes_only_what_it_wrote(root):
    own = [root / "graphs" / "sales", root / "graphs" / "draft-2", root / "backbones" / "vit.pth"]
    for folder in (*own[:2], own[2].parent):
        folder.mkdir(parents=True)
    for path in own:
        path.touch()
        age(path, 10**6)
    for number in range(MOST_NOTES + 5):
        text_of(number)
        cache.write_note(key_of(number), b"note")
    assert all(path.exists() for path in own)
    assert len(graphs(root)) == MOST_GRAPHS + 2
    assert len(list((root / "backbones").iterdir())) == MOST_NOTES + 1
