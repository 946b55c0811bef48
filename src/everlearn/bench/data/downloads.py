"""Getting a public set's files: from the user's copy, from the cache, or by download."""

import logging
import os
import shutil
import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from everlearn.bench.digests import file_digest
from everlearn.errors import EverlearnError, cause_of, needing
from everlearn.results import OnProgress
from everlearn.runtime.files import beside, locked

CACHE_VARIABLE = "EVERLEARN_DATA"
RETRIES = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Remote:
    url: str
    checksum: str
    """ALGORITHM:DIGEST"""
    folder: str = ""
    """What an archive unpacks to."""
    marker: str = ""
    """A file in that folder, by which to know it under another name."""

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


class Store:
    """One set's place in the cache. The user's `copy` is only ever read."""

    def __init__(self, name: str, copy: str | None, progress: OnProgress) -> None:
        with needing("bench", f"The data set {name}"):
            import pooch
        pooch.get_logger().setLevel(logging.WARNING)
        self.cache = Path(os.environ.get(CACHE_VARIABLE) or pooch.os_cache("everlearn")) / name
        self.cache, self.progress = self.cache.expanduser().absolute(), progress
        self.copy = None if copy is None else Path(copy).expanduser().absolute()

    def file(self, remote: Remote) -> Path:
        """A list is small, so one that the copy lacks is downloaded."""
        return self._own_file(remote) or self._downloaded(remote)

    def folder(self, *forms: Remote) -> Path:
        """The copy may hold the set in any of these forms. The first is the one to download."""
        for remote in forms if self.copy else ():
            assert self.copy is not None
            inner = self.copy / remote.folder
            if (inner / remote.marker).exists():
                return inner
            if remote.marker and (self.copy / remote.marker).exists():
                return self.copy
            if archive := self._own_file(remote):
                return self._unpacked(remote, archive)
        if self.copy:
            wanted = " or ".join(f"{each.folder}/ or {each.name}" for each in forms)
            raise EverlearnError(f"There is no {wanted} at {self.copy}. Check --copy.")
        return self._unpacked(forms[0], None)

    def made(self, name: str, make: Callable[[Path], None]) -> Path:
        """A folder that is made once, and appears only when whole."""
        if not (folder := self.cache / name).is_dir():
            with locked(folder.with_name(f"{name}.making")):
                if not folder.is_dir():
                    shutil.rmtree(draft := beside(folder, "tmp"), ignore_errors=True)
                    try:
                        draft.mkdir()
                        make(draft)
                        draft.rename(folder)
                    finally:
                        shutil.rmtree(draft, ignore_errors=True)
        return folder

    def _own_file(self, remote: Remote) -> Path | None:
        if self.copy is None:
            return None
        places = (self.copy, self.copy / remote.name, self.copy / "txt" / remote.name)
        return next((at for at in places if at.name == remote.name and at.is_file()), None)

    def _unpacked(self, remote: Remote, own: Path | None) -> Path:
        def unpack(draft: Path) -> None:
            if own:
                _verify(own, remote.checksum)
            archive = own or self._downloaded(remote)
            log.info("Unpacking %s, once.", remote.name)
            _unpack(archive, draft)
            if not own:
                archive.unlink()

        return self.made(remote.name.partition(".")[0], unpack) / remote.folder

    def _downloaded(self, remote: Remote) -> Path:
        import pooch

        bar = _Bar(f"downloading {remote.name}", self.progress)
        try:
            downloader = pooch.HTTPDownloader(progressbar=bar, chunk_size=2**20, timeout=30)
            self.cache.mkdir(parents=True, exist_ok=True)
            registry, urls = {remote.name: remote.checksum}, {remote.name: remote.url}
            files = pooch.Pooch(self.cache, "", registry, urls, retry_if_failed=RETRIES)
            return Path(files.fetch(remote.name, downloader=downloader))
        except (OSError, ValueError) as error:
            raise EverlearnError(
                f"Cannot download {remote.url}: {cause_of(error)[:200]}. Try again, or fetch it "
                "another way and give --copy the folder that holds it."
            ) from error


def _unpack(archive: Path, folder: Path) -> None:
    """It has the published checksum, so its members are known to stay inside the folder."""
    import pooch

    unpacker = pooch.Unzip if archive.suffix == ".zip" else pooch.Untar
    try:
        unpacker(extract_dir=str(folder))(str(archive), "download", None)
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise EverlearnError(
            f"Cannot unpack {archive}: {cause_of(error)}. Check the file and the free space."
        ) from error


def _verify(file: Path, checksum: str) -> None:
    algorithm, _, expected = checksum.partition(":")
    if file_digest(file, algorithm) != expected:
        raise EverlearnError(f"{file} does not have the published checksum. Download it again.")


class _Bar:
    """What pooch reports a download's bytes to."""

    def __init__(self, activity: str, progress: OnProgress) -> None:
        self.activity, self.progress, self.done, self.total = activity, progress, 0, 0

    def update(self, count: int) -> None:
        if self.done < self.total:
            self.done = min(self.done + count, self.total)
            self.progress(self.activity, self.done, self.total)

    def reset(self) -> None:
        """Called at the end."""

    close = reset
