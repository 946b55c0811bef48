"""Keeping the frames that a model was unsure of, so that they can be taught back."""

import logging
import math
import re
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path

from everlearn.errors import EverlearnError, cause_of, whole_number
from everlearn.images.decode import decode_upright
from everlearn.images.sources import ImageSource, direct_source
from everlearn.results import Prediction
from everlearn.runtime.files import write_atomically
from everlearn.video.frames import encode_jpeg

MOST_KEPT = 200
# A prediction that scores less is unsure.
SURE_SCORE = 0.7
# The fewest seconds between two saved frames.
SAVE_INTERVAL = 2
SAVED_NAME = re.compile(r"unsure-\d{8}-\d{6}-\d{6}\.jpg")

log = logging.getLogger(__name__)


class UnsureFrames:
    """A folder of the latest `most` unsure frames. No other file or folder in it is touched."""

    def __init__(self, folder: Path, most: int) -> None:
        self._folder = folder
        self._most = checked_keep(most)
        self._last_try = -math.inf
        self._last_saved: Prediction | None = None
        self._failing = False
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise EverlearnError(f"Cannot keep frames in {folder}: {cause_of(error)}.") from error

    def offer(self, image: Callable[[], ImageSource], prediction: Prediction, time: float) -> None:
        """Save the image if its prediction is unsure, and it is not too soon after the last."""
        if not _is_unsure(prediction) or time - self._last_try < SAVE_INTERVAL:
            return
        # A scene that has not changed comes with the very same prediction, and is saved once.
        if prediction is self._last_saved:
            return
        self._last_try = time
        jpeg = encode_jpeg(decode_upright(direct_source(image())))
        file = self._folder / f"unsure-{datetime.now(timezone.utc):%Y%m%d-%H%M%S-%f}.jpg"
        try:
            # This makes the folder again if it was moved away.
            write_atomically(file, lambda draft: draft.write_bytes(jpeg))
            self._last_saved = prediction
            self._failing = False
            self._remove_oldest(newest=file)  # only now, so that a failed save loses no frame
        except (OSError, EverlearnError) as error:  # a full disk is no reason to stop watching
            if not self._failing:
                cause = cause_of(error.__cause__ or error)
                log.warning("Cannot save a frame in %s: %s.", self._folder, cause)
            self._failing = True

    def _remove_oldest(self, newest: Path) -> None:
        """`newest` stays even if its name is the oldest, as after a board has lost the time."""
        saved = (file for file in self._folder.iterdir() if SAVED_NAME.fullmatch(file.name))
        others = sorted(file for file in saved if file != newest)
        surplus = max(0, len(others) + 1 - self._most)
        for file in others[:surplus]:
            file.unlink(missing_ok=True)


def checked_keep(most: object) -> int:
    return whole_number("The frames to keep", most, 1, 100_000)


def _is_unsure(prediction: Prediction) -> bool:
    return prediction.unknown or (prediction.score is not None and prediction.score < SURE_SCORE)
