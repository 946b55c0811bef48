"""Tasks that are learned in the background, one at a time. An accepted one survives a restart."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from everlearn.core.draft import Draft
from everlearn.core.learn import TaskOptions
from everlearn.core.model_file import UnusableFile
from everlearn.errors import EverlearnError
from everlearn.images.checking import NothingReadable
from everlearn.images.sources import LabelledImages
from everlearn.model.history import renamed_since
from everlearn.names import new_among, require_no_twins
from everlearn.results import Skipped, TaskReport
from everlearn.runtime.device import release_freed_memory
from everlearn.runtime.files import Busy, beside, locked
from everlearn.runtime.memory import ShortOfMemory
from everlearn.serve.served import ServedModel
from everlearn.serve.spool import (
    IncomingTask,
    SpooledTask,
    TaskRequest,
    WaitingTask,
    arriving,
    unfinished_tasks,
)

MOST_WAITING = 4
MOST_REMEMBERED = 50
MOST_CRASHES = 3
CLAIM_SECONDS = 0.5
RETRY_SECONDS = 1
MEMORY_WAIT_SECONDS = 60

Ending = Literal["done", "failed", "cancelled"]

log = logging.getLogger(__name__)


class QueueFull(EverlearnError):
    """There is no room for another job now."""


class _Interrupted(Exception):
    """Raised into a task, which then leaves the model as it was."""


@dataclass
class Job:
    id: str
    labels: dict[str, int]
    """How many files it was sent for each label. A clip is one file."""
    state: Literal["waiting", "running", "done", "failed", "cancelled"] = "waiting"
    activity: str | None = None
    done: int = 0
    total: int = 0
    report: TaskReport | None = None
    error: str | None = None
    skipped: list[Skipped] = field(default_factory=list)
    """The files that could not be read, also if the task failed because none could."""
    version: str | None = None
    """The version of the model that it made."""

    @property
    def open(self) -> bool:
        return self.state in ("waiting", "running")


class JobQueue:
    """It takes in tasks, runs them on one thread, and remembers the latest."""

    def __init__(self, served: ServedModel, on_end: Callable[[Ending], object]) -> None:
        self._served = served
        self._spool = beside(served.path, "uploads")
        self._on_end = on_end
        self._jobs: dict[str, Job] = {}
        self._open_tasks: dict[str, WaitingTask] = {}
        """The files of the open jobs that have not been cancelled."""
        self._cancelled_early = deque[str](maxlen=MOST_REMEMBERED)
        """Ids that were cancelled while their upload was still on its way."""
        self._digests: dict[str, str] = {}
        self._lock = threading.RLock()
        self._worker = ThreadPoolExecutor(1, "everlearn-job")
        self._claim = ExitStack()
        """Holds the lock that makes this the one server that learns for the model."""
        self._claimed = threading.Event()
        self._why_unclaimed = ""
        self._stopping = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._worker.submit(self._await_claim)  # a lock belongs to the thread that took it
        try:
            self._require_claim()
        except EverlearnError as error:
            log.warning("This server cannot learn for now. %s", error)
        try:
            yield
        finally:
            self._stopping.set()
            self._worker.submit(self._claim.close)
            self._worker.shutdown()
            if left := sum(isinstance(at, SpooledTask) for at in self._open_tasks.values()):
                log.info("%d task(s) will be finished at the next start.", left)

    def all(self) -> list[Job]:
        with self._lock:
            return list(self._jobs.values())

    def find(self, id: str) -> Job | None:
        return self._jobs.get(id)

    def require_able(self) -> None:
        """Raise unless this server could learn a task now."""
        self._require_claim()
        self._served.editable()

    def receiving(self) -> AbstractContextManager[IncomingTask]:
        """A place for a task's files, unless it could not be learned now."""
        self.require_able()
        return arriving(self._spool)

    def start(self, task: WaitingTask) -> Job:
        """An id that is known gives its job, so a client that heard no answer may send again."""
        order = task.order
        loaded = self._served.current()
        names = renamed_since(loaded.card.history, order.version, dict.fromkeys(order.labels))
        require_no_twins(new_among(names, loaded.classes), loaded.classes)
        task.seal()
        with self._lock:
            return self.resent(order.id, order.digest) or self._admit(task)

    def resent(self, id: str, digest: str) -> Job | None:
        """The job of a task that was sent before."""
        with self._lock:
            if self._digests.get(id, digest) != digest:
                raise EverlearnError(f"Another task has the id {id}. Give each its own.")
            return self._jobs.get(id)

    def cancel(self, id: str) -> Job | None:
        """A running one stops at its next step, or ends as done if it is being saved."""
        with self._lock:
            if (job := self._jobs.get(id)) is None:
                self._cancelled_early.append(id)
            elif task := self._open_tasks.pop(id, None):
                task.withdraw()
                if job.state == "waiting":
                    self._end(job, task, "cancelled")
            return job

    def _await_claim(self) -> None:
        """Be the one server that keeps uploads for this model, and take up what the last left."""
        while not self._claimed.is_set():
            try:
                self._claim.enter_context(locked(beside(self._served.path, "server"), patience=0))
            except EverlearnError as error:
                other = "Another server learns for this model. Use that one."
                self._why_unclaimed = other if isinstance(error, Busy) else str(error)
                if self._stopping.wait(CLAIM_SECONDS):
                    return
                continue
            if left := unfinished_tasks(self._spool):
                log.info("Taking up %d task(s) that an earlier run accepted.", len(left))
            for task in left:
                self._queue(task)
            self._claimed.set()

    def _require_claim(self) -> None:
        if self._claimed.wait(4 * CLAIM_SECONDS):
            return
        if self._why_unclaimed:
            raise EverlearnError(self._why_unclaimed)
        raise QueueFull("The server is still starting. Try again.")

    def _admit(self, task: WaitingTask) -> Job:
        """Queue a new task, unless it was cancelled on its way or there are too many."""
        order = task.order
        if order.id in self._cancelled_early:
            job = self._register(order)
            self._end(job, task, "cancelled")
            return job
        ended = [job.id for job in self._jobs.values() if not job.open]
        if len(self._jobs) - len(ended) >= MOST_WAITING:
            raise QueueFull(f"{MOST_WAITING} tasks are under way. Try again when one has ended.")
        for name in ended[: 1 - MOST_REMEMBERED]:
            del self._jobs[name], self._digests[name]
        order.place = 1 + max((each.order.place for each in self._open_tasks.values()), default=0)
        task.write_order()
        return self._queue(task)

    def _register(self, order: TaskRequest) -> Job:
        self._digests[order.id] = order.digest
        job = self._jobs[order.id] = Job(order.id, dict(Counter(order.labels)))
        return job

    def _queue(self, task: WaitingTask) -> Job:
        with self._lock:
            job = self._register(task.order)
            self._open_tasks[job.id] = task
        self._worker.submit(self._run, job, task)
        return job

    def _run(self, job: Job, task: WaitingTask) -> None:
        with self._lock:
            if self._stopping.is_set() or not job.open:
                return
            job.state = "running"
        named = zip(task.files, task.order.names, strict=True)
        names = {str(file): name for file, name in named if isinstance(file, Path)}

        def as_sent(skipped: Iterable[Skipped]) -> list[Skipped]:
            return [Skipped(names.get(str(each.path)), each.reason) for each in skipped]

        try:
            report = self._already_saved(task.order) or self._learn(job, task)
            job.skipped = as_sent(report.skipped)
            assert task.order.result is not None
            job.version, _ = task.order.result
            job.report = replace(report, skipped=job.skipped)
            self._end(job, task, "done")
        except _Interrupted:
            task.order.crashes = 0
            with suppress(EverlearnError):
                if not self._save_order(task):
                    self._end(job, task, "cancelled")
        except Exception as error:  # whatever it is, the client must hear that the job has ended
            job.error = str(error)
            if isinstance(error, NothingReadable):
                job.skipped = as_sent(error.skipped)
            for path in sorted(names, key=len, reverse=True):
                job.error = job.error.replace(path, names[path])
            unforeseen = not isinstance(error, EverlearnError)
            log.warning("The task %s failed. %s", job.id, job.error, exc_info=unforeseen)
            self._end(job, task, "failed")
        release_freed_memory()

    def _already_saved(self, order: TaskRequest) -> TaskReport | None:
        """The task's report, if an earlier server saved it and was cut off before it said so."""
        if order.result is None:
            return None
        version, report = order.result
        history = self._served.current().card.history
        return report if any(entry.version == version for entry in history) else None

    def _learn(self, job: Job, task: WaitingTask) -> TaskReport:
        order = task.order
        crashes = order.crashes
        if crashes >= MOST_CRASHES:
            raise EverlearnError(
                f"The server was cut off {MOST_CRASHES} times in this task, perhaps for lack of "
                "memory. Send fewer or smaller images."
            )

        def progress(activity: str, done: int, total: int) -> None:
            if self._stopping.is_set() or job.id not in self._open_tasks:
                raise _Interrupted
            job.activity, job.done, job.total = activity, done, total

        def learn(draft: Draft) -> None:
            order.crashes, order.result = crashes + 1, None
            self._save_order(task)
            labels = renamed_since(draft.model.card.history, order.version, order.labels)
            card = draft.model.card
            if order.cut_to and not (card.tasks or card.preprocessing.region):
                draft.set_region(order.cut_to)
            options = TaskOptions(epochs=order.epochs, seed=order.seed, region=order.region)
            report = draft.learn(LabelledImages([*task.files], labels), options, progress)
            progress("saving", len(order.names), len(order.names))
            order.result = draft.model.card.version, report
            self._save_order(task)

        # What stands in its way is not the sender's fault, so it waits and keeps its images.
        progress("waiting for the model", 0, len(order.names))
        deadline = None
        while True:
            try:
                self._served.change(learn, by=order.by)
                assert order.result is not None
                return order.result[1]
            except (Busy, UnusableFile):
                waiting_for = "the model"
            except ShortOfMemory:
                waiting_for = "memory"
                deadline = deadline or time.monotonic() + MEMORY_WAIT_SECONDS
                if time.monotonic() >= deadline:
                    raise
            if order.crashes != crashes:  # a server that dies while it waits was not killed by it
                order.crashes, order.result = crashes, None
                self._save_order(task)
            progress(f"waiting for {waiting_for}", 0, len(order.names))
            if self._stopping.wait(RETRY_SECONDS):
                raise _Interrupted

    def _save_order(self, task: WaitingTask) -> bool:
        """Write down how far the task has come. False if it has been cancelled."""
        with self._lock:
            if task.order.id not in self._open_tasks:
                return False
            task.write_order()
            return True

    def _end(self, job: Job, task: WaitingTask, state: Ending) -> None:
        with self._lock:
            self._open_tasks.pop(job.id, None)
            task.remove()
            job.state = state
        self._on_end(state)
