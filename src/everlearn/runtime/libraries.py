"""Stopping before an old ONNX Runtime aborts the process, on an Arm board with cores offline.

Before 1.27 it keeps a table with a row for each online core, and indexes it by a core's number
(onnxruntime#24092). No option turns that off, and JetPack 6's Python can install nothing newer.
"""

import os
import platform
import subprocess
import sys
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from everlearn.errors import EverlearnError

CORES = Path("/sys/devices/system/cpu")
FIXED_IN = (1, 27)
# Most versions abort at their import, and 1.20 at its first session.
START = """
import onnxruntime, onnxruntime.datasets
onnxruntime.InferenceSession(onnxruntime.datasets.get_example("sigmoid.onnx"))
"""


def require_onnxruntime_can_start() -> None:
    """Call it before the import."""
    if _has_cores_offline_on_arm() and not _is_fixed() and _start_aborts():
        raise EverlearnError(
            "ONNX Runtime before 1.27 crashes while some of this board's cores are offline. Bring "
            "them online (on a Jetson, choose a power mode with all cores: sudo nvpmodel -m MODE), "
            "or upgrade onnxruntime, which needs Python 3.11 or later."
        )


def _has_cores_offline_on_arm() -> bool:
    if platform.machine() != "aarch64":
        return False
    try:
        # Not the file `offline`, which also lists cores that could be added but are not there.
        return (CORES / "online").read_text() != (CORES / "present").read_text()
    except OSError:
        return False


def _is_fixed() -> bool:
    try:
        major, minor, *_ = version("onnxruntime").split(".")
    except PackageNotFoundError:  # a build with another name, such as onnxruntime-gpu
        return False
    return (int(major), int(minor)) >= FIXED_IN


@cache
def _start_aborts() -> bool:
    """Tried in another process, as it depends on which cores are offline and on their clocks."""
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    try:
        trial = subprocess.run([sys.executable, "-c", START], env=environment, capture_output=True)
    except OSError:
        return True  # nothing shows that it is safe
    return trial.returncode < 0  # killed by a signal


def silence_hub() -> None:
    """Hugging Face's client describes the program around it with each request by default."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if constants := sys.modules.get("huggingface_hub.constants"):  # it read that at its import
        constants.HF_HUB_DISABLE_TELEMETRY = True  # type: ignore[attr-defined]


def silence_onnxruntime() -> None:
    """Before its import. The call is for a host program that has imported it already."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
