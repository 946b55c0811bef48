"""Tasks that are learned in the background, one at a time, and the uploads that they wait with."""

import logging
import secrets
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Literal, NamedTuple

from everlearn.errors import EverlearnError, cause_of
from everlearn.images.sources import Labelled
from everlearn.learning import learn_task
from everlearn.loaded import LoadedModel
from everlearn.results import Skipped, TaskReport
from everlearn.runtime.device import release_freed_memory
from everlearn.serve.served import Served
from everlearn.store.atomic import Busy, beside, locked

MOST_WAITING, MOST_REMEMBERED = 4, 50

log = logging.getLogger(__name__)


class Full(EverlearnError):
    """There is no room for another job now."""


class _Cancelled(Exception):
    """Raised into a task, which then leaves the model as it was."""


class Upload(NamedTuple):
    name: str
    """The client's, which is only ever reported back."""
    content: IO[bytes]
    label: str


@dataclass
class Job:
    id: str
    state: Literal["waiting", "running", "done", "failed", "cancelled"] = "waiting"
    activity: str | None = None
    done: int = 0
    total: int = 0
    report: TaskReport | None = None
    error: str | None = None

    @property
    def open(self) -> bool:
        return self.state in ("waiting", "running")


class Jobs:
    def __init__(self, served: Served) -> None:
        self._served, self._uploads = served, beside(served.path, "uploads")
        self._jobs: dict[str, Job] = {}
        self._cancelled: set[str] = set()
        self._lock, self._worker = threading.Lock(), ThreadPoolExecutor(1, "everlearn-job")
        self._claimed, self._claim = False, ExitStack()

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            self._require_claim()
        except EverlearnError as error:
            log.warning("This server cannot learn for now. %s", error)
        try:
            yield
        finally:
            for job in self.all():
                self.cancel(job)
            self._worker.submit(self._claim.close)
            self._worker.shutdown()

    def _require_claim(self) -> None:
        """Be the one server that keeps uploads for this model, and clear what a crash left."""

        def claim() -> None:
            if not self._claimed:
                self._claim.enter_context(locked(beside(self._served.path, "server"), patience=0))
                shutil.rmtree(self._uploads, ignore_errors=True)
                self._claimed = True

        try:
            if not self._claimed:
                self._worker.submit(claim).result()  # a lock belongs to the thread that took it
        except Busy as error:
            raise EverlearnError("Another server learns for this model. Use that one.") from error

    def all(self) -> list[Job]:
        with self._lock:
            return list(self._jobs.values())

    def start(self, uploads: Sequence[Upload], epochs: int | None, seed: int) -> Job:
        self._require_claim()
        job = self._admitted()
        files = {self._uploads / job.id / f"{at}": each for at, each in enumerate(uploads)}
        try:
            self._uploads.mkdir(mode=0o700, exist_ok=True)
            (self._uploads / job.id).mkdir()
            for file, upload in files.items():
                with file.open("wb") as written:
                    shutil.copyfileobj(upload.content, written)
        except OSError as error:
            if job.id in self._cancelled:  # which removed its folder
                self._end(job, "cancelled")
                return job
            job.error = f"Cannot keep the images: {cause_of(error)}. Free some space."
            self._end(job, "failed")
            raise EverlearnError(job.error) from error
        self._worker.submit(self._run, job, files, epochs, seed)
        return job

    def cancel(self, job: Job) -> None:
        """A running one stops at its next step, or ends as done if it is being saved."""
        with self._lock:
            if job.open:
                self._cancelled.add(job.id)
            unstarted = job.state == "waiting"
        if unstarted:
            self._end(job, "cancelled")

    def _admitted(self) -> Job:
        with self._lock:
            ended = [job.id for job in self._jobs.values() if not job.open]
            if len(self._jobs) - len(ended) >= MOST_WAITING:
                raise Full(f"{MOST_WAITING} tasks are under way. Try again when one has ended.")
            for name in ended[: 1 - MOST_REMEMBERED]:
                del self._jobs[name]
                self._cancelled.discard(name)
            job = Job(secrets.token_hex(8))
            self._jobs[job.id] = job
            return job

    def _run(self, job: Job, files: dict[Path, Upload], epochs: int | None, seed: int) -> None:
        with self._lock:
            if job.id in self._cancelled or not job.open:
                self._end(job, "cancelled")
                return
            job.state = "running"
        names = {str(file): upload.name for file, upload in files.items()}
        try:
            report = self._learn(job, files, epochs, seed)
            skipped = [Skipped(names[str(each.path)], each.reason) for each in report.skipped]
            job.report = replace(report, skipped=skipped)
            self._end(job, "done")
        except _Cancelled:
            self._end(job, "cancelled")
        except Exception as error:  # whatever it is, the client must hear that the job has ended
            if not isinstance(error, EverlearnError):
                log.exception("A task failed: %s.", cause_of(error))
            job.error = str(error)
            for path in sorted(names, key=len, reverse=True):
                job.error = job.error.replace(path, names[path])
            self._end(job, "failed")
        release_freed_memory()

    def _learn(
        self, job: Job, files: dict[Path, Upload], epochs: int | None, seed: int
    ) -> TaskReport:
        def progress(activity: str, done: int, total: int) -> None:
            if job.id in self._cancelled:
                raise _Cancelled
            job.activity, job.done, job.total = activity, done, total

        given, reports = Labelled(list(files), [upload.label for upload in files.values()]), []

        def learn(loaded: LoadedModel) -> LoadedModel:
            loaded, report = learn_task(loaded, given, epochs=epochs, seed=seed, progress=progress)
            progress("saving", len(files), len(files))
            reports.append(report)
            return loaded

        while not reports:
            progress("waiting for the model", 0, len(files))
            with suppress(Busy):  # the command line is changing it
                self._served.change(learn)
        return reports[0]

    def _end(self, job: Job, state: Literal["done", "failed", "cancelled"]) -> None:
        shutil.rmtree(self._uploads / job.id, ignore_errors=True)
        job.state = state
