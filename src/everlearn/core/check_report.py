"""What users are told of a check. `check.py` carries one out."""

from everlearn.errors import CheckFailed
from everlearn.names import listed
from everlearn.results import CheckReport


def describe_check(report: CheckReport) -> str:
    return (
        f"On {report.images} check images, accuracy goes from {report.accuracy_before:.1%} "
        f"to {report.accuracy_after:.1%}, and the unknown share from {report.unknown_before:.1%} "
        f"to {report.unknown_after:.1%}."
    )


def require_passed(report: CheckReport | None) -> None:
    if report and not report.passed:
        raise CheckFailed(
            f"The check failed, so nothing was changed. {describe_check(report)} The classes that "
            f"suffered are {listed(each.label for each in report.suffered)}. Look for a wrong "
            "label or a look-alike. More classes to choose from also cost accuracy, so raise "
            "--max-drop if this change brings many.",
            report,
        )
