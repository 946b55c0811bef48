"""What users are told of a check. `check.py` carries one out."""

from everlearn.errors import CheckFailed
from everlearn.model.history import TaskEntry
from everlearn.model.model import Model
from everlearn.names import listed
from everlearn.results import CheckReport


def describe_check(report: CheckReport) -> str:
    return (
        f"On {report.images} check images, accuracy goes from {report.accuracy_before:.1%} "
        f"to {report.accuracy_after:.1%}, and the unknown share from {report.unknown_before:.1%} "
        f"to {report.unknown_after:.1%}."
    )


def require_passed(report: CheckReport | None, model: Model | None = None) -> None:
    """A merged `model` tells which devices taught the tasks at fault."""
    if report is None or report.passed:
        return
    advice = (
        "Look for a wrong label or a look-alike. More classes to choose from also cost accuracy, "
        "so raise --max-drop if this change brings many."
    )
    if report.at_fault and model:
        tasks = {task.id: task for task in model.assignment.tasks.values()}
        remedies = (_remedy_for(tasks[id], model) for id in report.at_fault)
        advice = (
            f"It would pass {listed(remedies, quoted=False)}. `everlearn info` shows what those "
            "tasks taught. Mend that on a device, or give --skip-faulty to let the merge do it."
        )
    raise CheckFailed(
        f"The check failed, so nothing was changed. {describe_check(report)} The classes that "
        f"suffered are {listed(each.label for each in report.suffered)}. {advice}",
        report,
    )


def _remedy_for(task: TaskEntry, model: Model) -> str:
    named = f"task {task.id} from {task.device}" if task.device else f"task {task.id}"
    classes = {model.assignment.name_of(cell) for cell in task.cells}
    if forgotten := sorted(map(str, classes - model.card.images.keys())):
        return f"with {listed(forgotten)} restored from {named}"
    return f"without {named}"
