"""An exported graph in ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from everlearn.errors import EverlearnError, cause_of, needing
from everlearn.export.metadata import INPUT, Metadata
from everlearn.images.sources import Pixels
from everlearn.meters.limits import core_limit
from everlearn.telemetry import silence_onnxruntime


class Session:
    def __init__(self, path: Path) -> None:
        self._runtime = _opened(path)
        self.metadata = Metadata.of(self._runtime.get_modelmeta().custom_metadata_map, path)

    def outputs(self, views: Sequence[Pixels]) -> list[np.ndarray]:
        """The fields of `Answers`."""
        return self._runtime.run(None, {INPUT: np.stack(views)})


def _opened(path: Path) -> Any:
    if not path.is_file():
        raise EverlearnError(f"There is no model file at {path}. `everlearn export` makes one.")
    with needing("onnx", "An exported model"):
        silence_onnxruntime()
        import onnxruntime
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a failure is raised as well
    # With 0 it takes all the host's cores, in a container too.
    options.intra_op_num_threads = core_limit() or 0
    # Between a camera's frames, its threads would otherwise keep the cores busy.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise EverlearnError(
            f"ONNX Runtime cannot open {path} ({cause_of(error)[:300]}). If the file is whole, "
            "upgrade onnxruntime, or export it with a lower --opset."
        ) from error
