"""What a sensor has seen lately, kept in memory until somebody names it."""

import secrets
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.box.sensor import Sensor
from everlearn.core.loaded_model import LoadedModel
from everlearn.core.predict import ClassSelector
from everlearn.core.watched_model import TOP
from everlearn.errors import EverlearnError
from everlearn.images.views import WHOLE_FRAME, Region
from everlearn.results import Candidate, Prediction
from everlearn.runtime.runtime import computing
from everlearn.runtime.units import MIB
from everlearn.serve.jobs import Job
from everlearn.stats.grouping import directions_of, groups_of
from everlearn.video.decoding import DecodedFrame
from everlearn.video.frames import encode_jpeg, region_pixels
from everlearn.video.watching import Sight

BOX_BYTES = 24 * MIB
"""The inboxes of a box's sensors share this."""
MOST_SEEN = 200
# Those that a person took to teach, and has yet to name.
MOST_TAKEN, TAKEN_SECONDS = 120, 600
# A thing is half in view as its event starts and ends, so the picture is the middle one of these.
MOST_CANDIDATES, CANDIDATE_SECONDS = 7, 0.5
RECURRING = 3


class Features(NamedTuple):
    encoder: object
    """What made them. They hold for every model that has the same."""
    tokens: NDArray[np.float16]


@dataclass(eq=False)
class Picture:
    jpeg: bytes
    """Of the sensor's region alone."""
    answer: str | None = None
    """The class that its event named, or None for unknown."""
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    seen_at: float = field(default_factory=time.time)
    features: Features | None = None
    job: Job | None = None
    """The latest that was to learn it."""

    @property
    def is_free(self) -> bool:
        return self.job is None or self.job.state in ("failed", "cancelled")

    @property
    def nbytes(self) -> int:
        return len(self.jpeg) + (self.features.tokens.nbytes if self.features else 0)

    def is_read_by(self, encoder: object) -> bool:
        return self.features is not None and self.features.encoder == encoder


# These two names are part of /openapi.json.
@dataclass(frozen=True)
class Shown:
    id: str
    time: str


@dataclass(frozen=True)
class Group:
    pictures: list[Shown]
    """Oldest first."""
    unknown: bool
    top: list[Candidate]
    """The model's best guesses, with their mean scores."""
    recurring: bool
    """Whether it is an unknown thing that keeps coming."""


class Inbox:
    """One picture for each of a sensor's events. None is ever written to a disk."""

    def __init__(self, sensor: Sensor, most_bytes: int) -> None:
        self._sensor = sensor
        self._most_bytes = most_bytes
        self._lock = threading.RLock()
        self._seen: list[Picture] = []
        self._taken = deque[Picture](maxlen=MOST_TAKEN)
        self._region: Region | None = None
        self._candidates: list[bytes] = []
        self._answer: str | None = None
        self._next_candidate: float | None = None
        """When the event that is under way wants another, if it does."""
        self._grouped: tuple[object, list[Group]] = None, []
        sensor.observers.append(self._observe)

    def take(self) -> Picture:
        """What the camera shows now, to be taught."""
        picture = Picture(_jpeg_of(self._sensor.picture(), self._tidied()))
        with self._lock:
            self._taken.append(picture)
        return picture

    def find(self, ids: Collection[str]) -> list[Picture]:
        """Those of them that are still here."""
        self._tidied()
        with self._lock:
            return [each for each in (*self._seen, *self._taken) if each.id in ids]

    def teach(self, ids: Collection[str], start: Callable[[list[bytes]], Job]) -> Job:
        """Start a job with those pictures. They come back if it fails or is cancelled."""
        with self._lock:
            if not (pictures := [each for each in self.find(ids) if each.is_free]):
                raise EverlearnError(
                    "Those pictures are gone. Somebody has named them or moved the area, or they"
                    " were too old."
                )
            job = start([each.jpeg for each in pictures])
            for each in pictures:
                each.job = job
        return job

    def dismiss(self, ids: Collection[str]) -> None:
        self._remove(lambda each: each.id in ids)

    def groups(self) -> list[Group]:
        """As today's model sees them. The unknown come first, and then the least sure."""
        model = self._tidied()
        encoder = _encoder_of(model)
        with self._lock:
            pictures = [each for each in self._seen if each.is_free and each.is_read_by(encoder)]
        state = model.version, [each.id for each in pictures]
        grouped = self._grouped
        if grouped[0] != state:
            among = set(self._sensor.settings.among or ()).intersection(model.classes) or None
            grouped = self._grouped = state, sorted(_groups(pictures, model, among), key=_sureness)
        return grouped[1]

    def _observe(self, sight: Sight) -> None:
        model = self._tidied()
        frame, event = sight.frame, sight.event
        if event:
            self._choose_candidate()
            self._answer = None if event.unknown else event.label
            self._next_candidate = None if event.error else frame.time
        due = self._next_candidate
        if due is not None and frame.time >= due and sight.agrees:
            self._candidates.append(_jpeg_of(frame.image, model))
            self._next_candidate = frame.time + CANDIDATE_SECONDS
        if len(self._candidates) == MOST_CANDIDATES:
            self._choose_candidate()
        self._read_one(model)

    def _choose_candidate(self) -> None:
        candidates, self._candidates, self._next_candidate = self._candidates, [], None
        if candidates:
            picture = Picture(candidates[(len(candidates) - 1) // 2], self._answer)
            with self._lock:
                self._seen.append(picture)
            self._make_room()

    def _read_one(self, model: LoadedModel) -> None:
        """One at a time, so that a model with other features holds up no camera."""
        encoder = _encoder_of(model)
        with self._lock:
            unread = next((each for each in self._seen if not each.is_read_by(encoder)), None)
        if unread:
            with suppress(EverlearnError):  # a lack of memory passes, and it is tried again
                unread.features = self._sensor.passes.submit(_features, unread.jpeg, model).result()
            self._make_room()

    def _make_room(self) -> None:
        """The commonest answer loses its oldest, so that a busy day pushes out nothing rare."""
        with self._lock:
            seen = self._seen
            while len(seen) > MOST_SEEN or sum(each.nbytes for each in seen) > self._most_bytes:
                [(commonest, _)] = Counter(each.answer for each in seen).most_common(1)
                seen.remove(next(each for each in seen if each.answer == commonest))

    def _tidied(self) -> LoadedModel:
        """The sensor's model, once the pictures that are of no more use to it are gone."""
        model = self._sensor.model
        assert isinstance(model, LoadedModel)
        with self._lock:
            if (region := model.reader.region or WHOLE_FRAME) != self._region:
                self._region, self._candidates = region, []
                self._remove(lambda _: True)
            self._remove(lambda each: each.job is not None and each.job.state == "done")
            while self._taken and time.time() - self._taken[0].seen_at > TAKEN_SECONDS:
                self._taken.popleft()
        return model

    def _remove(self, is_gone: Callable[[Picture], bool]) -> None:
        with self._lock:
            for pictures in (self._seen, self._taken):
                for each in list(filter(is_gone, pictures)):
                    pictures.remove(each)


def _jpeg_of(image: DecodedFrame, model: LoadedModel) -> bytes:
    return encode_jpeg(region_pixels(image, model.reader.size, model.reader.region))


def _encoder_of(model: LoadedModel) -> object:
    card, prompts = model.card, model.method.classifier.encoder_id or model.version
    return card.backbone.sha256, card.preprocessing.size, card.pools, prompts


@computing()
def _features(jpeg: bytes, model: LoadedModel) -> Features:
    [tokens] = model.within(WHOLE_FRAME).tokens([jpeg], {})
    return Features(_encoder_of(model), tokens.astype(np.float16))


@computing()
def _groups(pictures: list[Picture], model: LoadedModel, among: set[str] | None) -> Iterable[Group]:
    """Pictures that get one answer are grouped by likeness, as some may be of something else."""
    if not (pictures and model.classes):
        return []
    head = model.method.classifier.head
    selector = ClassSelector(model.classes, top=TOP, among=among)
    predictions: list[Prediction] = []
    features = []
    for tokens in (each.features.tokens.astype(np.float32) for each in pictures if each.features):
        predictions += selector.predictions(head.answer(tokens))
        features.append(head.read(tokens))
    rows = np.concatenate(features)
    by_answer = defaultdict[str | None, list[int]](list)
    for number, each in enumerate(predictions):
        by_answer[None if each.unknown else each.label].append(number)
    return [
        _group([(pictures[numbers[at]], predictions[numbers[at]]) for at in members])
        for numbers in by_answer.values()
        for members in groups_of(directions_of(rows[numbers], head))
    ]


def _group(members: list[tuple[Picture, Prediction]]) -> Group:
    scores = defaultdict[str, float](float)
    for _, prediction in members:
        for each in prediction.top or ():
            scores[each.label] += each.score / len(members)
    best = sorted(scores, key=lambda label: -scores[label])[:TOP]
    unknown = members[0][1].unknown
    return Group(
        pictures=[Shown(picture.id, _date(picture.seen_at)) for picture, _ in members],
        unknown=unknown,
        top=[Candidate(label, scores[label]) for label in best],
        recurring=unknown and len(members) >= RECURRING,
    )


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")


def _sureness(group: Group) -> float:
    return -len(group.pictures) if group.unknown else group.top[0].score
