"""Keeping the frames that a model was unsure of, so that they can be taught back."""

import logging
import math
import re
from datetime import datetime, timezone
from pathlib import Path

from everlearn.errors import EverlearnError, cause_of, whole_number
from everlearn.images.decode import upright
from everlearn.images.sources import Source, whole
from everlearn.results import Prediction
from everlearn.video.clips import jpeg_of

MOST_KEPT = 200
SURE = 0.7
SECONDS_APART = 2
OWN = re.compile(r"unsure-\d{8}-\d{6}-\d{6}\.jpg")

log = logging.getLogger(__name__)


class UnsureFrames:
    """Its oldest frames make room for new ones. It touches no other file, and no folder within."""

    def __init__(self, folder: Path, most: int) -> None:
        self._folder, self._most = folder, whole_number("The frames to keep", most, 1, 100_000)
        self._last, self._failing = -math.inf, False
        self._saved: Prediction | None = None
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise EverlearnError(f"Cannot keep frames in {folder}: {cause_of(error)}.") from error

    def consider(self, image: Source, found: Prediction, time: float) -> None:
        """A scene that has not changed comes with the very same prediction, and is saved once."""
        unsure = found.unknown or (found.score is not None and found.score < SURE)
        if not unsure or found is self._saved or time - self._last < SECONDS_APART:
            return
        self._last, self._saved = time, found
        file = self._folder / f"unsure-{datetime.now(timezone.utc):%Y%m%d-%H%M%S-%f}.jpg"
        try:
            own = sorted(each for each in self._folder.iterdir() if OWN.fullmatch(each.name))
            for old in own[: max(0, len(own) + 1 - self._most)]:
                old.unlink(missing_ok=True)
            file.write_bytes(jpeg_of(upright(whole(image))))
            self._failing = False
        except OSError as error:  # a full disk is no reason to stop watching
            if not self._failing:
                log.warning("Cannot save a frame in %s: %s.", self._folder, cause_of(error))
            self._failing = True
