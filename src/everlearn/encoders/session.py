"""The one place that opens ONNX Runtime."""

from pathlib import Path
from typing import Any

from everlearn.runtime.limits import core_limit
from everlearn.runtime.telemetry import silence_onnxruntime


def open_session(path: Path) -> Any:
    silence_onnxruntime()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a failure is raised as well
    # With 0 it takes all the host's cores, in a container too.
    options.intra_op_num_threads = core_limit() or 0
    # Between a camera's frames, its threads would otherwise keep the cores busy.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
