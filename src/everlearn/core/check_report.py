"""What users are told of a check. `check.py` carries one out."""

from everlearn.errors import CheckFailed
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
        devices = {task.id: task.device for task in model.assignment.tasks.values()}
        tasks = (f"{id} from {devices[id]}" if devices[id] else id for id in report.at_fault)
        advice = (
            "It would pass without the teaching, or the removal, of task "
            f"{listed(tasks, quoted=False)}. Mend that on its device, or give --skip-faulty to "
            "merge without it."
        )
    raise CheckFailed(
        f"The check failed, so nothing was changed. {describe_check(report)} The classes that "
        f"suffered are {listed(each.label for each in report.suffered)}. {advice}",
        report,
    )
