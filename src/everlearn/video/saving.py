"""Keeping the frames that a model was unsure of, so that they can be taught back."""

import logging
import math
import re
from datetime import datetime, timezone
from pathlib import Path

from everlearn.errors import EverlearnError, cause_of, whole_number
from everlearn.images.decode import decode_upright
from everlearn.images.sources import ImageSource, direct_source
from everlearn.results import Prediction
from everlearn.runtime.files import write_atomically
from everlearn.video.frames import jpeg_of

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

    def consider(self, image: ImageSource, found: Prediction, time: float) -> None:
        """A scene that has not changed comes with the very same prediction, and is saved once."""
        unsure = found.unknown or (found.score is not None and found.score < SURE)
        if not unsure or found is self._saved or time - self._last < SECONDS_APART:
            return
        self._last, jpeg = time, jpeg_of(decode_upright(direct_source(image)))
        file = self._folder / f"unsure-{datetime.now(timezone.utc):%Y%m%d-%H%M%S-%f}.jpg"
        try:
            # This makes the folder again if it was moved away. Old frames go only afterwards.
            write_atomically(file, lambda draft: draft.write_bytes(jpeg))
            self._saved, self._failing = found, False
            self._make_room_for(file)
        except (OSError, EverlearnError) as error:  # a full disk is no reason to stop watching
            if not self._failing:
                cause = cause_of(error.__cause__ or error)
                log.warning("Cannot save a frame in %s: %s.", self._folder, cause)
            self._failing = True

    def _make_room_for(self, new: Path) -> None:
        """It stays even if its name is the oldest, as after a board has lost the time."""
        others = sorted(at for at in self._folder.iterdir() if OWN.fullmatch(at.name) and at != new)
        for old in others[: max(0, len(others) + 1 - self._most)]:
            old.unlink(missing_ok=True)
