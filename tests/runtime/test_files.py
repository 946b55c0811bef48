"""Locking and replacing files on other platforms, through stand-ins."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers.faults import failing

from everlearn import EverlearnError
from everlearn.runtime import files


def test_a_folder_that_may_not_be_written_is_tried_once(tmp_path, monkeypatch):
    tries = []

    def denied(*given):
        tries.append(given)
        assert len(tries) == 1
        raise PermissionError(errno.EACCES, "Access is denied")

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", denied)
        with pytest.raises(EverlearnError, match="Access is denied"):
            files.check_writable(tmp_path / "model")


def write(path, text="new"):
    with files.locked(path):
        files.write_atomically(path, lambda draft: draft.write_text(text))


def test_on_windows_a_reader_holds_up_a_save_and_does_not_fail_it(tmp_path, monkeypatch):
    steps = iter([failing(PermissionError(errno.EACCES, "in use"))] * 3 + [Path.replace])
    monkeypatch.setattr(Path, "replace", lambda *given: next(steps)(*given))
    monkeypatch.setattr(files, "WINDOWS", True)
    write(tmp_path / "model")
    assert (tmp_path / "model").read_text() == "new"


def test_a_drive_with_no_permissions_takes_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "chmod", failing(PermissionError(errno.EPERM, "FAT")))
    write(tmp_path / "model")
    assert (tmp_path / "model").read_text() == "new"


@pytest.mark.skipif(os.name != "posix", reason="needs fcntl")
def test_on_macos_the_drives_own_cache_is_flushed(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", lambda _, call: calls.append(call))
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="darwin"))
    files.write_atomically(tmp_path / "model", Path.touch)
    assert calls == [51, 51]  # the file, and then its folder


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="needs to be root")
def test_one_sudo_does_not_shut_the_owner_out(tmp_path):
    (path := tmp_path / "model").touch(0o600)
    os.chown(path, 1234, 1234)
    write(path)
    assert (path.stat().st_uid, path.stat().st_mode & 0o777) == (1234, 0o600)
    assert files.beside(path, "lock").stat().st_mode & 0o777 == 0o666


@pytest.mark.skipif(os.name != "posix", reason="needs owners")
def test_a_lock_that_another_user_left_is_named_with_its_owner(tmp_path, monkeypatch):
    (lock := files.beside(tmp_path / "model", "lock")).touch()
    monkeypatch.setattr("filelock.FileLock.acquire", failing(PermissionError(errno.EACCES, "no")))
    with pytest.raises(EverlearnError, match=f"{lock} belongs to user {os.getuid()}"):
        write(tmp_path / "model")
