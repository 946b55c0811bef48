"""Running an exported model on ONNX Runtime."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from everlearn.errors import NOT_FINITE, EverlearnError, cause_of, needing
from everlearn.export.metadata import INPUT, Metadata
from everlearn.images.reader import Reader
from everlearn.images.sources import Pixels, Source
from everlearn.images.views import Views
from everlearn.predicting import Predicting
from everlearn.results import Answer, Skipped


class Predictor(Predicting):
    """A file from `everlearn export`, which predicts and evaluates as its learner did."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._session = _session(path := Path(path))
        self._metadata = Metadata.of(self._session.get_modelmeta().custom_metadata_map, path)
        images = self._metadata.preprocessing
        self._reader = Reader(Views(test=images.view), images.size, threads=1)

    @property
    def classes(self) -> list[str]:
        return list(self._metadata.classes)

    def _outputs(self, views: Sequence[Pixels]) -> list[np.ndarray]:
        return self._session.run(None, {INPUT: np.stack(views)})

    def _answer(
        self, images: Sequence[Source], skipped: dict[int, Skipped], take: Callable[[Answer], None]
    ) -> None:
        # One at a time: on a CPU a batch takes more memory, and hardly less time.
        for view in self._reader.test_views(images, skipped):
            [label], [scores], _, [unknown] = self._outputs([view])
            if not np.isfinite(scores).all():
                raise EverlearnError(NOT_FINITE)
            take(Answer(int(label), float(scores[label]), bool(unknown)))


def _session(path: Path) -> Any:
    if not path.is_file():
        raise EverlearnError(f"There is no model file at {path}. `everlearn export` makes one.")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports its use over the network
    with needing("onnx", "An exported model"):
        import onnxruntime
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a failure is raised as well
    # Between a camera's frames, its threads would otherwise keep the cores busy.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise EverlearnError(
            f"ONNX Runtime cannot open {path} ({cause_of(error)[:300]}). If the file is whole, "
            "upgrade onnxruntime, or export it with a lower --opset."
        ) from error
