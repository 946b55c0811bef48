"""Getting a public set's files: from the user's copy, from the cache, or by download."""

import logging
import os
import shutil
import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from everlearn.bench.files import file_digest
from everlearn.errors import EverlearnError, cause_of, needing
from everlearn.results import OnProgress
from everlearn.runtime.files import beside, locked

CACHE_VARIABLE = "EVERLEARN_DATA"
RETRIES = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Remote:
    """A published file."""

    url: str
    checksum: str
    """ALGORITHM:DIGEST"""
    folder: str = ""
    """The folder that an archive unpacks to."""
    marker: str = ""
    """A file in that folder, which identifies a copy of it that was renamed."""

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


class DataStore:
    """Where one set's files are: the user's `copy`, which is only ever read, or else the cache."""

    def __init__(self, name: str, copy: str | None, progress: OnProgress) -> None:
        with needing("bench", f"The data set {name}"):
            import pooch
        pooch.get_logger().setLevel(logging.WARNING)
        root = Path(os.environ.get(CACHE_VARIABLE) or pooch.os_cache("everlearn"))
        self.cache = (root / name).expanduser().absolute()
        self.copy = None if copy is None else Path(copy).expanduser().absolute()
        self.progress = progress

    def file(self, remote: Remote) -> Path:
        """A file that lists a split. It is small, so it is downloaded if the copy lacks it."""
        return self._file_in_copy(remote) or self._download(remote)

    def folder(self, *archives: Remote) -> Path:
        """The unpacked set. A copy may be any of these archives, and a download is the first."""
        if self.copy is None:
            return self._unpack_once(archives[0], own_archive=None)
        for remote in archives:
            if (self.copy / remote.folder / remote.marker).exists():
                return self.copy / remote.folder
            if remote.marker and (self.copy / remote.marker).exists():
                return self.copy
            if archive := self._file_in_copy(remote):
                return self._unpack_once(remote, archive)
        wanted = " or ".join(f"{remote.folder}/ or {remote.name}" for remote in archives)
        raise EverlearnError(f"There is no {wanted} at {self.copy}. Check --copy.")

    def make_once(self, name: str, fill: Callable[[Path], None]) -> Path:
        """A folder in the cache, which `fill` makes the first time. It appears only when whole."""
        folder = self.cache / name
        if folder.is_dir():
            return folder
        with locked(folder.with_name(f"{name}.making")):
            if folder.is_dir():  # another process made it while this one waited
                return folder
            draft = beside(folder, "tmp")
            shutil.rmtree(draft, ignore_errors=True)
            try:
                draft.mkdir()
                fill(draft)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        return folder

    def _file_in_copy(self, remote: Remote) -> Path | None:
        if self.copy is None:
            return None
        for place in (self.copy, self.copy / remote.name, self.copy / "txt" / remote.name):
            if place.name == remote.name and place.is_file():
                return place
        return None

    def _unpack_once(self, remote: Remote, own_archive: Path | None) -> Path:
        def fill(draft: Path) -> None:
            if own_archive:
                _verify(own_archive, remote.checksum)
            archive = own_archive or self._download(remote)
            log.info("Unpacking %s, once.", remote.name)
            _unpack(archive, draft)
            if not own_archive:
                archive.unlink()

        return self.make_once(remote.name.partition(".")[0], fill) / remote.folder

    def _download(self, remote: Remote) -> Path:
        import pooch

        bar = _DownloadProgress(f"downloading {remote.name}", self.progress)
        try:
            downloader = pooch.HTTPDownloader(progressbar=bar, chunk_size=2**20, timeout=30)
            self.cache.mkdir(parents=True, exist_ok=True)
            files = pooch.Pooch(
                self.cache,
                base_url="",
                registry={remote.name: remote.checksum},
                urls={remote.name: remote.url},
                retry_if_failed=RETRIES,
            )
            return Path(files.fetch(remote.name, downloader=downloader))
        except (OSError, ValueError) as error:
            raise EverlearnError(
                f"Cannot download {remote.url}: {cause_of(error)[:200]}. Try again, or fetch it "
                "another way and give --copy the folder that holds it."
            ) from error


def _unpack(archive: Path, folder: Path) -> None:
    """The archive must have the published checksum, which keeps its members inside the folder."""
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


class _DownloadProgress:
    """Stands in for pooch's progress bar, and passes the bytes on. pooch sets `total`."""

    def __init__(self, activity: str, progress: OnProgress) -> None:
        self.activity = activity
        self.progress = progress
        self.done = 0
        self.total = 0

    def update(self, count: int) -> None:
        if self.done < self.total:
            self.done = min(self.done + count, self.total)
            self.progress(self.activity, self.done, self.total)

    def reset(self) -> None:
        """pooch calls this and `close` at the end, when there is nothing more to report."""

    close = reset


# Where the public sets are published

_TORONTO = "https://www.cs.toronto.edu/~kriz"
# Both papers use CODA-Prompt's split of ImageNet-R.
_SPLITS = (
    "https://raw.githubusercontent.com/GT-RIPL/CODA-Prompt/"
    "6417d4f68754be68b697c7ca2323ee61e791e1a3/dataloaders/splits"
)
_VISDA = "http://csr.bu.edu/ftp/visda/2019/multi-source"

_ALL = [
    Remote(
        f"{_TORONTO}/cifar-100-binary.tar.gz",
        "sha256:58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        "cifar-100-binary",
        "train.bin",
    ),
    Remote(
        f"{_TORONTO}/cifar-100-python.tar.gz",
        "md5:eb9058c3a382ffc7106e4002c42a8d85",
        "cifar-100-python",
        "meta",
    ),
    Remote(
        "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
        "md5:a61312130a589d0ca1a8fca1f2bd3337",
        "imagenet-r",
        "n01443537",
    ),
    Remote(
        f"{_SPLITS}/imagenet-r_train.yaml",
        "sha256:6bcaa14ca9359915ac3a44c48ae71388146385686eb15da79a37844421a0b845",
    ),
    Remote(
        f"{_SPLITS}/imagenet-r_test.yaml",
        "sha256:57275ac242d68983a4f39ccb81ec34f48b1bd920b9cd79e6e8040d7c042db02a",
    ),
    Remote(
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        "md5:97eceeb196236b17998738112f37df78",
        "CUB_200_2011",
        "images.txt",
    ),
    Remote(
        f"{_VISDA}/groundtruth/clipart.zip",
        "sha256:f8f248a3e8bbc9868c523ae24e6601b4c2ad102afc60c0efeb4f3255df22354d",
        "clipart",
    ),
    Remote(
        f"{_VISDA}/real.zip",
        "sha256:d7fe010b430c5b510f85d657d38c4a1924822695fabea4fef57bd00dba251d63",
        "real",
    ),
    Remote(
        f"{_VISDA}/infograph.zip",
        "sha256:891e14f476317e97b6f06d6498c11d0a5b8d0c8b57210765ed9beb072da611fa",
        "infograph",
    ),
    Remote(
        f"{_VISDA}/sketch.zip",
        "sha256:23a7dbae7016b343e934399beaa8a68728fb5e570ebe2c71df9b75cf91c499fc",
        "sketch",
    ),
    Remote(
        f"{_VISDA}/groundtruth/painting.zip",
        "sha256:fa47e6d405503ea0286cabd767f176bd30e988b63ddd7b9db16cf030c9770015",
        "painting",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/clipart_test.txt",
        "sha256:62c8e36aaba1c41ad9e249099739707220a44c08f167b37ef420f34a31628a6b",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/clipart_train.txt",
        "sha256:affdadf5f95a7583e6b98030a3d35007e2613ee4dd942393c5a705ec2b429312",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/real_test.txt",
        "sha256:2b3f75bcde309aeb5931292084b2162e936b5f189e3bb1ad716f0f74c460864c",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/real_train.txt",
        "sha256:19d483256d24aef19e581b65eda8333fd918aef3eb733fe499ff384120e3a289",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/infograph_test.txt",
        "sha256:413cfa54ac92e7e6b242f4f09fbd9c8ace85c4deaf3cb6c81ff6b68264460136",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/infograph_train.txt",
        "sha256:36b44cbd41a2915e0dc73b4f4be8862a6f3c220f93c8d63fb2439beeae3aefda",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/sketch_test.txt",
        "sha256:3fb48fca18c507c4321f007c3f62b308ec232ff6928cbfe2af64e76ec366e840",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/sketch_train.txt",
        "sha256:72f4bc6afa5702a1ccba800d0053c1427de87439dfaf246dbc9a2e71abfec54f",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/painting_test.txt",
        "sha256:11472b13b5188e09f06918b12eebb660588c97a20e43e268d9b02e3e37eb8f97",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/painting_train.txt",
        "sha256:f1da38d50a702fddf1329f85bc607d7a2abcae7e6aec75e1fd49cc1bd340d47b",
    ),
]
REMOTES = {remote.name: remote for remote in _ALL}
