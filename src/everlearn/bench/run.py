"""One run of the class-incremental protocol. It resumes at its last epoch."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from everlearn.bench import probes
from everlearn.bench.files import file_digest
from everlearn.bench.metrics import average_accuracy, chance
from everlearn.bench.records import RunFolder, RunJob, RunResult, TaskCost
from everlearn.bench.tasks import read_lists
from everlearn.core.learn import TaskOptions, learn_task
from everlearn.core.loaded_model import LoadedModel
from everlearn.core.model_file import ModelFile
from everlearn.core.predict import evaluate
from everlearn.encoders.locate import DEFAULT_BACKBONE
from everlearn.errors import EverlearnError
from everlearn.images.find import find_labelled
from everlearn.methods.backbone import choose_device
from everlearn.model.epoch_file import drop_epoch
from everlearn.recipes.parts import BACKBONE, OWN
from everlearn.results import CAVEAT, CHECKING, EPOCH, OnProgress, no_progress, without_advice
from everlearn.runtime.files import locked_by_main
from everlearn.runtime.machine import hardware, versions
from everlearn.runtime.processes import is_main, world_size
from everlearn.runtime.random import Key
from everlearn.runtime.runtime import Runtime

# Seconds between the epochs that are kept, so that writing them adds little to a task's cost.
EPOCHS_APART = 60

log = logging.getLogger(__name__)


def execute_run(folder: RunFolder, job: RunJob, progress: OnProgress = no_progress) -> None:
    """A failure is left in the folder, for the sweep to report."""
    # A stopped sweep's process or cluster job may still be at work on it.
    with locked_by_main(folder.path / "run"):
        try:
            if not folder.done(job):
                with _sorted_warnings() as warnings:
                    _Runner(folder, job, progress, warnings).finish()
        except Exception as error:
            if is_main():
                folder.fail(error)
            if world_size() > 1:
                raise  # which ends the others, or they could wait for this process for ever


@contextmanager
def _sorted_warnings() -> Iterator[list[str]]:
    """Keep those that put a result in doubt, and hide advice on classes, which would bury them."""
    kept: list[str] = []

    class Keeper(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if CAVEAT.items() <= vars(record).items():
                kept.append(record.getMessage())

    everlearn = logging.getLogger("everlearn")
    everlearn.addHandler(keeper := Keeper())
    try:
        with without_advice():
            yield kept
    finally:
        everlearn.removeHandler(keeper)


class _Runner:
    def __init__(
        self, folder: RunFolder, job: RunJob, progress: OnProgress, warnings: list[str]
    ) -> None:
        self.warnings = warnings
        self.folder, self.job, self.run, self.progress = folder, job, job.run, progress
        self.runtime = Runtime.of(
            choose_device(self.run.device), self.run.memory, self.run.precision
        )
        self.model_file = ModelFile(folder.model)
        self.loaded, self.result = self._resumed() or self._begun()

    def finish(self) -> None:
        numbers, result = list(range(1, self.job.tasks + 1)), self.result
        steps = [numbers] if self.run.recipe.training.single_task else [[each] for each in numbers]
        for step in steps[len(result.tasks) :]:
            result.tasks.append(self._learn(step))
            result.warnings = list(dict.fromkeys(result.warnings + self.warnings))
            if not self.run.protocol.final_only:
                result.matrix.append(self._accuracies(step[-1]))
            self.loaded = self.loaded.without((), purge=True)
            if is_main():
                if "drift" in self.run.probes:
                    result.drift.append(self._drift(step))
                self.folder.write_result(
                    result
                )  # before the model, whose tasks say how much of it counts
                self.model_file.write(self.loaded.model)
            place = f"{self.job.label}: task {step[-1]} of {len(numbers)}"
            found = (
                f", and accuracy is {average_accuracy(result.matrix):.1%}" if result.matrix else ""
            )
            log.info("%s took %.1f s%s.", place, result.tasks[-1].seconds, found)
        if self.run.protocol.final_only:
            result.matrix = [self._accuracies(len(numbers))]
        if is_main():
            self._conclude()

    def _conclude(self) -> None:
        paths, _ = read_lists(self.job.lists, "test", 1)
        if self.run.recipe.tokens.needs_query:
            key = Key(self.run.seed, 0)
            probes.draw_patches(self.loaded, paths, key, self.folder.patches)
        batches = "batch-latency" in self.run.probes
        tests = [read_lists(self.job.lists, "test", task + 1) for task in range(self.job.tasks)]
        self.result.chance = chance([labels for _, labels in tests])
        every = [path for task, _ in tests for path in task]
        self.result.pool_use = probes.pool_use(self.loaded, every)
        self.result.warnings += probes.collapse(self.result.pool_use, self.run.recipe)
        self.result.inference = probes.inference(self.loaded, paths, batches=batches)
        self.result.model_sha256 = file_digest(self.folder.model, "sha256")
        self.folder.write_result(self.result)
        self._tidy(keep_model=self.job.keep_model)
        if self.job.keep_model:
            log.info("%s: the model is %s.", self.job.label, self.folder.model)

    def _resumed(self) -> tuple[LoadedModel, RunResult] | None:
        if (result := self.folder.result(self.job.inputs)) is None:
            return None
        try:
            model = self.model_file.read()
        except EverlearnError:  # absent or damaged; any other failure must not cost the model
            return None
        done = model.card.tasks
        del result.tasks[done:], result.matrix[done:], result.drift[done:]
        result.environment["shares_machine"] |= self.job.shares_machine
        log.info("%s: resuming after task %d.", self.job.label, done)
        return LoadedModel.of(model, self.runtime, path=self.folder.model), result

    def _begun(self) -> tuple[LoadedModel, RunResult]:
        if is_main():
            # A model from other inputs must never be taken for this run's.
            self._tidy(keep_model=False)
        run, backbone = self.run, self.run.backbone or DEFAULT_BACKBONE
        loaded = LoadedModel.new(
            self.runtime, backbone=backbone, method=run.method, size=run.size, settings=run.settings
        )
        card = loaded.card
        environment = {
            "backbone": backbone,
            "backbone_sha256": card.backbone.sha256,
            "size": card.preprocessing.size,
            "precision": loaded.runtime.precision,
            "device": self.runtime.device.name,
            "processes": world_size(),
            "shares_machine": self.job.shares_machine,
            "hardware": hardware(self.runtime),
            "versions": versions(),
        }
        result = RunResult(self.job.inputs, environment)
        if is_main():
            if self.folder.result(self.job.inputs) is None:
                drop_epoch(self.folder.model)  # it may be of added code that has been edited since
            self.folder.write_result(result)
        return loaded, result

    def _tidy(self, *, keep_model: bool) -> None:
        for file in (*[self.folder.model] * (not keep_model), *self.folder.path.glob("[0-9]*.npy")):
            file.unlink(missing_ok=True)

    def _learn(self, tasks: list[int]) -> TaskCost:
        seen = planned = 0
        first_epoch = ""

        def watch(activity: str, done: int, total: int) -> None:
            nonlocal seen, planned, first_epoch
            if activity == CHECKING:
                planned = multiply_adds()  # planning passes blank images through the backbone
            elif activity.startswith(EPOCH):
                seen, first_epoch = total, first_epoch or activity
            self.progress(activity, done, total)

        given, run = find_labelled(read_lists(self.job.lists, "train", *tasks)), self.run
        options = TaskOptions(
            seed=run.seed,
            strict=run.strict,
            resume_beside=self.folder.model,
            seconds_between_saves=EPOCHS_APART,
        )
        self.runtime.device.reset_peak()
        with self.loaded.method.classifier.encoder.counting_multiply_adds() as multiply_adds:
            self.loaded, report = learn_task(self.loaded, given, options, progress=watch)
            own = (multiply_adds() - planned, report.peak_memory_bytes)
        counts, peaks = zip(*self.runtime.group.all_gather(own), strict=True)
        networks = {run.settings.get(name) for name in ("prompts.query", "loss.reference")}
        trained = self.loaded.model.info().history[-1].epochs
        resumed = bool(trained) and not first_epoch.startswith(f"{EPOCH} 1/")
        if resumed:
            message = "Task %d was resumed, and is left out of the time and energy."
            log.warning(message, tasks[-1], extra=CAVEAT)
        # A meter cannot tell runs on one machine apart, nor see other processes' devices.
        alone = not self.job.shares_machine and world_size() == 1
        return TaskCost(
            images=report.images,
            skipped=len(report.skipped),
            images_seen=seen or report.images,
            seconds=report.seconds,
            peak_memory_bytes=max(peaks),
            flops=sum(counts) if networks <= {None, BACKBONE, OWN} and not resumed else None,
            energy_joules=report.energy_joules if alone else None,
            energy_meter=report.energy_meter if alone else None,
            prompts=report.prompts,
            resumed=resumed,
            epochs=trained,
        )

    def _accuracies(self, tasks: int) -> list[float]:
        """On each of the first so many."""
        score = partial(evaluate, self.loaded, strict=self.run.strict, progress=self.progress)
        tests = (read_lists(self.job.lists, "test", task + 1) for task in range(tasks))
        return [score(find_labelled(given)).accuracy for given in tests]

    def _drift(self, step: list[int]) -> list[list[float]]:
        def tokens(task: int) -> np.ndarray:
            paths, _ = read_lists(self.job.lists, "train", task)
            return probes.class_tokens(self.loaded, paths)

        np.save(self.folder.path / f"{step[0]}.npy", tokens(step[0]))
        return [
            probes.drift(np.load(self.folder.path / f"{task}.npy"), tokens(task))
            for task in range(1, step[0])
        ]
