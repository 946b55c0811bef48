"""One run: learn each task, and test on all the tasks so far. A stopped run resumes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from everlearn.bench import probes
from everlearn.bench.files import file_digest
from everlearn.bench.metrics import average_accuracy, chance_level
from everlearn.bench.records import RunFolder, RunJob, RunResult, TaskCost
from everlearn.bench.tasks import ImageList, read_task_lists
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

# An epoch is saved only this often, so that writing adds little to a task's measured cost.
SECONDS_BETWEEN_SAVES = 60

log = logging.getLogger(__name__)


def execute_run(folder: RunFolder, job: RunJob, progress: OnProgress = no_progress) -> None:
    """Finish the run. Its result or its failure is left in the folder, for the sweep to report."""
    # A stopped sweep's process or cluster job may still be at work on it.
    with locked_by_main(folder.path / "run"):
        try:
            if folder.finished_result(job) is None:
                with _collecting_caveats() as caveats:
                    _Runner(folder, job, progress, caveats).finish()
        except Exception as error:
            if is_main():
                folder.write_failure(error)
            if world_size() > 1:
                raise  # this ends the other processes, which could otherwise wait for ever


@contextmanager
def _collecting_caveats() -> Iterator[list[str]]:
    """Collect the warnings that put a result in doubt, and hide the advice that would bury them."""
    caveats: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if CAVEAT.items() <= vars(record).items():  # it was logged with `extra=CAVEAT`
                caveats.append(record.getMessage())

    collector = Collector()
    logger = logging.getLogger("everlearn")
    logger.addHandler(collector)
    try:
        with without_advice():
            yield caveats
    finally:
        logger.removeHandler(collector)


class _Runner:
    """A run's model and result as it goes. Tasks are numbered from 1."""

    def __init__(
        self, folder: RunFolder, job: RunJob, progress: OnProgress, caveats: list[str]
    ) -> None:
        self.folder = folder
        self.job = job
        self.run = run = job.run
        self.progress = progress
        self.caveats = caveats
        self.runtime = Runtime.of(choose_device(run.device), run.memory, run.precision)
        self.model_file = ModelFile(folder.model)
        self.loaded, self.result = self._resume() or self._begin()

    def finish(self) -> None:
        numbers = list(range(1, self.job.tasks + 1))
        # A step is one call of `learn`: one task, or all of them at once for `joint`.
        steps = [numbers] if self.run.recipe.training.single_task else [[task] for task in numbers]
        for tasks in steps[len(self.result.tasks) :]:
            self._step(tasks)
        if self.run.protocol.final_only:
            self.result.matrix = [self._accuracies(last_task=self.job.tasks)]
        if is_main():
            self._probe_final_model()
            self.result.model_sha256 = file_digest(self.folder.model)
            self.folder.write_result(self.result)
            self._clean_up(keep_model=self.job.keep_model)
            if self.job.keep_model:
                log.info("%s: the model is %s.", self.job.label, self.folder.model)

    def _resume(self) -> tuple[LoadedModel, RunResult] | None:
        """The model and result that an earlier try left, if they are of the same inputs."""
        result = self.folder.partial_result(self.job)
        if result is None:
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

    def _begin(self) -> tuple[LoadedModel, RunResult]:
        if is_main():
            self._clean_up(keep_model=False)  # a model of other inputs must never pass for this one
        run = self.run
        backbone = run.backbone or DEFAULT_BACKBONE
        loaded = LoadedModel.new(
            self.runtime, backbone=backbone, method=run.method, size=run.size, settings=run.settings
        )
        environment = {
            "backbone": backbone,
            "backbone_sha256": loaded.card.backbone.sha256,
            "size": loaded.card.preprocessing.size,
            "precision": loaded.runtime.precision,
            "device": self.runtime.device.name,
            "processes": world_size(),
            "shares_machine": self.job.shares_machine,
            "hardware": hardware(self.runtime),
            "versions": versions(),
        }
        result = RunResult(self.job.inputs, environment)
        if is_main():
            if self.folder.partial_result(self.job) is None:
                drop_epoch(self.folder.model)  # it may be of added code that has been edited since
            self.folder.write_result(result)
        return loaded, result

    def _step(self, tasks: list[int]) -> None:
        """Learn these tasks as one, test, and save the result and the model."""
        result = self.result
        result.tasks.append(self._learn(tasks))
        result.warnings = list(dict.fromkeys(result.warnings + self.caveats))
        if not self.run.protocol.final_only:
            result.matrix.append(self._accuracies(last_task=tasks[-1]))
        if self.loaded.model.undo:  # a run needs no copy to undo from
            self.loaded = self.loaded.changed_to(replace(self.loaded.model, undo=None))
        if is_main():
            if "drift" in self.run.probes:
                result.drift.append(self._drift(tasks[0]))
            # The result goes first: on resuming, the model says how much of the result counts.
            self.folder.write_result(result)
            self.model_file.write(self.loaded.model)

        message = f"task {tasks[-1]} of {self.job.tasks} took {result.tasks[-1].seconds:.1f} s"
        if result.matrix:
            message += f", and accuracy is {average_accuracy(result.matrix):.1%}"
        log.info("%s: %s.", self.job.label, message)

    def _learn(self, tasks: list[int]) -> TaskCost:
        images = find_labelled(self._images("train", *tasks))
        options = TaskOptions(
            seed=self.run.seed,
            strict=self.run.strict,
            resume_beside=self.folder.model,
            seconds_between_saves=SECONDS_BETWEEN_SAVES,
        )
        self.runtime.device.reset_peak()
        with self.loaded.method.classifier.encoder.counting_multiply_adds() as multiply_adds:
            observer = _LearningObserver(self.progress, multiply_adds)
            self.loaded, report = learn_task(self.loaded, images, options, progress=observer)
            own_flops = multiply_adds() - observer.planning_flops
        by_process = self.runtime.group.all_gather((own_flops, report.peak_memory_bytes))
        flops, peaks = zip(*by_process, strict=True)

        epochs = list(self.loaded.model.assignment.tasks.values())[-1].epochs
        resumed = epochs > 0 and not observer.began_at_first_epoch
        if resumed:
            message = "Task %d was resumed, and is left out of the time and energy."
            log.warning(message, tasks[-1], extra=CAVEAT)
        networks = {self.run.settings.get(name) for name in ("prompts.query", "loss.reference")}
        all_counted = networks <= {None, BACKBONE, OWN} and not resumed
        # A meter cannot tell runs on one machine apart, nor see other processes' devices.
        metered_alone = not self.job.shares_machine and world_size() == 1
        return TaskCost(
            images=report.images,
            skipped=len(report.skipped),
            images_seen=observer.images_seen or report.images,
            seconds=report.seconds,
            peak_memory_bytes=max(peaks),
            flops=sum(flops) if all_counted else None,
            energy_joules=report.energy_joules if metered_alone else None,
            energy_meter=report.energy_meter if metered_alone else None,
            prompts=report.prompts,
            resumed=resumed,
            epochs=epochs,
        )

    def _accuracies(self, last_task: int) -> list[float]:
        """The accuracy on the test images of each task up to this one."""
        accuracies = []
        for task in range(1, last_task + 1):
            images = find_labelled(self._images("test", task))
            scores = evaluate(self.loaded, images, strict=self.run.strict, progress=self.progress)
            accuracies.append(scores.accuracy)
        return accuracies

    def _drift(self, task: int) -> list[list[float]]:
        """Save this task's class tokens, and measure how far each earlier task's have moved."""

        def tokens_now(number: int) -> np.ndarray:
            return probes.class_tokens(self.loaded, self._images("train", number).paths)

        np.save(self.folder.path / f"{task}.npy", tokens_now(task))
        return [
            probes.cosine_drift(np.load(self.folder.path / f"{earlier}.npy"), tokens_now(earlier))
            for earlier in range(1, task)
        ]

    def _probe_final_model(self) -> None:
        result = self.result
        recipe = self.run.recipe
        tests = [self._images("test", task) for task in range(1, self.job.tasks + 1)]
        if recipe.tokens.needs_query:
            key = Key(self.run.seed, 0)
            probes.draw_patches(self.loaded, tests[0].paths, key, self.folder.patches)
        result.chance = chance_level([test.labels for test in tests])
        all_paths = [path for test in tests for path in test.paths]
        result.pool_use = probes.pool_use(self.loaded, all_paths)
        if warning := probes.collapse_warning(result.pool_use, recipe):
            result.warnings.append(warning)
        time_batch = "batch-latency" in self.run.probes
        result.inference = probes.inference_cost(self.loaded, tests[0].paths, time_batch=time_batch)

    def _images(self, split: str, *tasks: int) -> ImageList:
        return read_task_lists(self.job.lists, split, *tasks)

    def _clean_up(self, *, keep_model: bool) -> None:
        if not keep_model:
            self.folder.model.unlink(missing_ok=True)
        for saved_tokens in list(self.folder.path.glob("[0-9]*.npy")):
            saved_tokens.unlink(missing_ok=True)


class _LearningObserver:
    """Passes a task's progress on, and notes from it what the task's report does not say."""

    def __init__(self, progress: OnProgress, multiply_adds: Callable[[], int]) -> None:
        self._progress = progress
        self._multiply_adds = multiply_adds
        self._first_epoch = ""
        self.images_seen = 0
        self.planning_flops = 0  # planning passes blank images through the backbone

    def __call__(self, activity: str, done: int, total: int) -> None:
        if activity == CHECKING:  # which follows the planning
            self.planning_flops = self._multiply_adds()
        elif activity.startswith(EPOCH):
            self.images_seen = total
            self._first_epoch = self._first_epoch or activity
        self._progress(activity, done, total)

    @property
    def began_at_first_epoch(self) -> bool:
        return self._first_epoch.startswith(f"{EPOCH} 1/")
