"""Preparing ONNX Runtime and Hugging Face's client before they are used.

Both report their use over the network unless they are stopped.

ONNX Runtime before 1.27 can also abort the process on an Arm board with cores offline. It keeps a
table with a row for each online core, and indexes it by a core's number (onnxruntime#24092). No
option turns that off, and JetPack 6's Python can install nothing newer.
"""

import os
import platform
import subprocess
import sys
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from everlearn.errors import EverlearnError

CPU_FOLDER = Path("/sys/devices/system/cpu")
ABORT_FIXED_IN = (1, 27)
# Most versions abort at their import, and 1.20 at its first session.
START_PROGRAM = """
import onnxruntime, onnxruntime.datasets
onnxruntime.InferenceSession(onnxruntime.datasets.get_example("sigmoid.onnx"))
"""


def silence_hub() -> None:
    """Stop Hugging Face's client from describing the program around it with each request."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # It reads the variable at its import, which a host program may have done already.
    if constants := sys.modules.get("huggingface_hub.constants"):
        constants.HF_HUB_DISABLE_TELEMETRY = True  # type: ignore[attr-defined]


def import_onnxruntime() -> Any:
    """Import ONNX Runtime with its telemetry off, or raise if that would abort the process."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if _has_cores_offline_on_arm() and not _abort_is_fixed() and _start_aborts():
        raise EverlearnError(
            "ONNX Runtime before 1.27 crashes while some of this board's cores are offline. Bring "
            "them online (on a Jetson, choose a power mode with all cores: sudo nvpmodel -m MODE), "
            "or upgrade onnxruntime, which needs Python 3.11 or later."
        )
    import onnxruntime

    # The variable comes too late if a host program has imported it already.
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _has_cores_offline_on_arm() -> bool:
    if platform.machine() != "aarch64":
        return False
    try:
        # Not the file `offline`, which also lists cores that could be added but are not there.
        return (CPU_FOLDER / "online").read_text() != (CPU_FOLDER / "present").read_text()
    except OSError:
        return False


def _abort_is_fixed() -> bool:
    try:
        major, minor, *_ = version("onnxruntime").split(".")
    except PackageNotFoundError:  # a build with another name, such as onnxruntime-gpu
        return False
    return (int(major), int(minor)) >= ABORT_FIXED_IN


@cache
def _start_aborts() -> bool:
    """Start ONNX Runtime in another process, since only some sets of offline cores do harm."""
    try:
        child = subprocess.run([sys.executable, "-c", START_PROGRAM], capture_output=True)
    except OSError:
        return True  # nothing shows that it is safe
    return child.returncode < 0  # killed by a signal
