"""One run of the class-incremental protocol, through `Learner`. It resumes at its last task."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from everlearn import lesson
from everlearn.backbone.locate import DEFAULT_BACKBONE
from everlearn.backbone.other import BACKBONE, OWN
from everlearn.bench import probes
from everlearn.bench.counting import Tally
from everlearn.bench.data.tasks import listed_images
from everlearn.bench.records import Job, Result, RunFolder, TaskCost
from everlearn.bench.scores import average_accuracy
from everlearn.engine import engine
from everlearn.errors import EverlearnError
from everlearn.keyed import Key
from everlearn.learner import Learner, model_of
from everlearn.meters.machine import hardware, versions
from everlearn.meters.memory import reset_peak
from everlearn.methods import combinations
from everlearn.ranks import leads, world_size
from everlearn.results import CHECKING, EPOCH, OnProgress, no_progress
from everlearn.store.atomic import locked_by_leader
from everlearn.store.model_file import ModelFiles

log = logging.getLogger(__name__)


def carry_out(folder: RunFolder, job: Job, progress: OnProgress = no_progress) -> None:
    """A failure is left in the folder, for the sweep to report."""
    # A stopped sweep's process or cluster job may still be at work on it.
    with locked_by_leader(folder.path / "run"):
        try:
            if not folder.finished(job.inputs):
                with _sorted_warnings() as warnings:
                    _Runner(folder, job, progress, warnings).finish()
        except Exception as error:
            if leads():
                folder.fail(error)
            if world_size() > 1:
                raise  # which ends the others, or they could wait for this process for ever


@contextmanager
def _sorted_warnings() -> Iterator[list[str]]:
    """Keep those that put a result in doubt, and hide advice on classes, which would bury them."""
    kept: list[str] = []

    def sort(record: logging.LogRecord) -> bool:
        if record.name != lesson.log.name:
            kept.append(record.getMessage())
        return record.name != lesson.log.name

    for each in (logs := (combinations.log, engine.log, lesson.log)):
        each.addFilter(sort)
    try:
        yield kept
    finally:
        for each in logs:
            each.removeFilter(sort)


class _Runner:
    def __init__(
        self, folder: RunFolder, job: Job, progress: OnProgress, warnings: list[str]
    ) -> None:
        self.warnings = warnings
        self.folder, self.job, self.run, self.progress = folder, job, job.run, progress
        self.learner, self.result = self._resumed() or self._begun()
        classifier = model_of(self.learner).classifier
        self.engine, self.tally = classifier.engine, Tally(classifier.vit)

    def finish(self) -> None:
        numbers, result = list(range(1, self.job.tasks + 1)), self.result
        steps = [numbers] if self.run.recipe.training.single_task else [[each] for each in numbers]
        for step in steps[len(result.tasks) :]:
            result.tasks.append(self._learn(step))
            result.warnings = list(dict.fromkeys(result.warnings + self.warnings))
            if not self.run.protocol.final_only:
                result.matrix.append(self._accuracies(step[-1]))
            if leads():
                if "drift" in self.run.probes:
                    result.drift.append(self._drift(step))
                self.folder.keep(result)  # before the model, whose tasks say how much of it counts
                self.learner.forget(purge=True)
                self.learner.save(self.folder.model)
            place = f"{self.job.label}: task {step[-1]} of {len(numbers)}"
            found = (
                f", and accuracy is {average_accuracy(result.matrix):.1%}" if result.matrix else ""
            )
            log.info("%s took %.1f s%s.", place, result.tasks[-1].seconds, found)
        self.tally.stop()
        if self.run.protocol.final_only:
            result.matrix = [self._accuracies(len(numbers))]
        if leads():
            self._conclude()

    def _conclude(self) -> None:
        paths, _ = listed_images(self.job.lists, "test", 1)
        if self.run.recipe.tokens.needs_query:
            key = Key(self.run.seed, 0)
            probes.draw_patches(model_of(self.learner), paths, key, self.folder.patches)
        batches = "batch-latency" in self.run.probes
        self.result.inference = probes.inference(self.learner, paths, batches=batches)
        self.folder.keep(self.result)
        self._tidy()

    def _running(self) -> dict[str, Any]:
        return {name: getattr(self.run, name) for name in ("device", "memory", "precision")}

    def _resumed(self) -> tuple[Learner, Result] | None:
        if (result := self.folder.result(self.job.inputs)) is None:
            return None
        try:
            done = len(ModelFiles().read(self.folder.model).card.history)
        except EverlearnError:  # absent or damaged; any other failure must not cost the model
            return None
        del result.tasks[done:], result.matrix[done:], result.drift[done:]
        result.environment["shares_machine"] |= self.job.shares_machine
        log.info("%s: resuming after task %d.", self.job.label, done)
        return Learner.load(self.folder.model, **self._running()), result

    def _begun(self) -> tuple[Learner, Result]:
        if leads():
            self._tidy()  # a model from other inputs must never be taken for this run's
        run, backbone = self.run, self.run.backbone or DEFAULT_BACKBONE
        learner = Learner(
            backbone, method=run.method, size=run.size, settings=run.settings, **self._running()
        )
        card, running = model_of(learner).card, model_of(learner).classifier.engine
        environment = {
            "backbone": backbone,
            "backbone_sha256": card.backbone.sha256,
            "size": card.preprocessing.size,
            "precision": running.precision,
            "device": str(running.device),
            "processes": world_size(),
            "shares_machine": self.job.shares_machine,
            "hardware": hardware(running.device),
            "versions": versions(),
        }
        return learner, Result(self.job.inputs, environment)

    def _tidy(self) -> None:
        for file in (self.folder.model, *self.folder.path.glob("[0-9]*.npy")):
            file.unlink(missing_ok=True)

    def _learn(self, tasks: list[int]) -> TaskCost:
        seen = 0

        def watch(activity: str, done: int, total: int) -> None:
            nonlocal seen
            if activity == CHECKING:
                self.tally.multiply_adds = 0  # planning passes blank images through the backbone
            elif activity.startswith(EPOCH):
                seen = total
            self.progress(activity, done, total)

        given, run = listed_images(self.job.lists, "train", *tasks), self.run
        reset_peak(self.engine.device)
        report = self.learner.learn(given, seed=run.seed, strict=run.strict, progress=watch)
        own = (self.tally.multiply_adds, report.peak_memory_bytes)
        counts, peaks = zip(*self.engine.team.gathered(own), strict=True)
        networks = {run.settings.get(name) for name in ("prompts.query", "loss.reference")}
        # A meter cannot tell runs on one machine apart, nor see a team's other devices.
        alone = not self.job.shares_machine and world_size() == 1
        return TaskCost(
            *(report.images, len(report.skipped), seen or report.images, report.seconds),
            peak_memory_bytes=max(peaks),
            flops=sum(counts) if networks <= {None, BACKBONE, OWN} else None,
            energy_joules=report.energy_joules if alone else None,
            energy_meter=report.energy_meter if alone else None,
            prompts=report.prompts,
        )

    def _accuracies(self, tasks: int) -> list[float]:
        """On each of the first so many."""
        evaluate = partial(self.learner.evaluate, strict=self.run.strict, progress=self.progress)
        tests = (listed_images(self.job.lists, "test", task + 1) for task in range(tasks))
        return [evaluate(given).accuracy for given in tests]

    def _drift(self, step: list[int]) -> list[list[float]]:
        def tokens(task: int) -> np.ndarray:
            paths, _ = listed_images(self.job.lists, "train", task)
            return probes.class_tokens(model_of(self.learner), paths)

        np.save(self.folder.path / f"{step[0]}.npy", tokens(step[0]))
        return [
            probes.drift(np.load(self.folder.path / f"{task}.npy"), tokens(task))
            for task in range(1, step[0])
        ]
