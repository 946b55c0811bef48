"""Noticing that a task's images are frames of a fixed camera, and learning their places."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from everlearn.encoders.encoder import Encoder
from everlearn.images.lights import LIGHTS, relit
from everlearn.images.sources import ImageSource, Pixels
from everlearn.model.arrays import Floats
from everlearn.recipes.task import Work
from everlearn.runtime.iterators import stacked
from everlearn.runtime.runtime import FLOAT, Plan
from everlearn.stats.cross_validation import SceneSample, Split
from everlearn.stats.evidence import Evidence
from everlearn.stats.head import StatisticsHead
from everlearn.stats.looks import is_one_scene, steady_frames, summarised

# So many frames of a class are enough for its looks. A task holds no more than the second number.
CLASS_FRAMES, TASK_FRAMES = 16, 128
RELIT_VIEWS = 3 * len(LIGHTS)


def scene_bytes(images: int, places: int, width: int) -> int:
    """What a task's frames take. Work on them ends before a head is fitted, and takes less."""
    return FLOAT * places * width * min(images, TASK_FRAMES)


class SceneFinder:
    """Holds the places of a few frames of each class, for as long as they may be a fixed camera's.

    The images must come class by class, and are known by their place in that order.
    """

    def __init__(
        self,
        head: StatisticsHead,
        evidence: Evidence,
        labels: Sequence[int],
        split: Split,
        *,
        looking: bool,
    ) -> None:
        """`head` and `evidence` are from before the task."""
        self._head = head
        self._labels = labels
        self._is_first_image = len(labels) == 1 and not evidence.classes
        self._images: dict[int, list[int]] = {}
        self._frames = defaultdict[int, list[Floats]](list)
        self._scenes: dict[int, Floats] = {}
        self._lone: dict[int, Floats] = {}
        self._wanted: set[int] = set()
        self._taught_looks: list[Floats] = []
        if not looking:
            return
        classes = set(labels)
        self._taught_looks = [at.looks.values for own in evidence.places.values() for at in own]
        each = min(CLASS_FRAMES, TASK_FRAMES // len(classes))
        for label in classes:
            own = np.flatnonzero(np.equal(labels, label) & (split.photos >= 0))
            evenly = np.linspace(0, len(own) - 1, min(len(own), each)).round().astype(int)
            self._images[label] = own[evenly].tolist()
            self._wanted.update(self._images[label])

    def wants(self, image: int) -> bool:
        return image in self._wanted

    def offer(self, image: int, places: Floats) -> None:
        """Take an image that it wants."""
        if not len(places):  # merged tokens have none
            return
        label = self._labels[image]
        self._frames[label].append(places)
        if image == self._images[label][-1]:
            frames = np.stack(self._frames.pop(label))
            kept = steady_frames(frames)
            if not kept.any() and self._taught_looks:
                looks = np.concatenate(self._taught_looks)
                kept = np.array([is_one_scene(frame[None], looks) for frame in frames])
                kept &= kept.mean() > 0.5  # among many photos and looks, a few align by chance
            if kept.any():
                self._images[label] = np.array(self._images[label])[kept].tolist()
                self._scenes[label] = frames[kept]
            elif len(frames) == 1:
                self._lone[label] = frames

    def samples(
        self,
        work: Work,
        encoder: Encoder,
        plan: Plan,
        sources: Sequence[ImageSource],
        digests: Sequence[int],
    ) -> dict[int, SceneSample]:
        """Once all images were offered: those of each class that is a scene, in more lights too."""
        scenes = self._scenes | self._lone_scenes()
        originals = {}
        for label, frames in scenes.items():
            count = min(RELIT_VIEWS, len(LIGHTS) * len(frames))
            originals[label] = np.arange(count) * len(frames) // count
        images = [self._images[label][at] for label, own in originals.items() for at in own]

        def relit_views(views: Iterator[Pixels]) -> Iterator[Pixels]:
            for done, (image, view) in enumerate(zip(images, views, strict=True)):
                light = done % len(LIGHTS)
                # By its pixels, so that a frame adds the same in any task, on any device.
                rng = np.random.default_rng([digests[image] % 2**64, light])
                yield relit(view, LIGHTS[light], rng)

        def places_of(batches: Iterator[Floats]) -> Iterator[Floats]:
            rows = (row for tokens in batches for row in self._head.design.places_in(tokens))
            for done, row in enumerate(rows, 1):
                work.progress("other lights", done, len(images))
                yield row

        samples = {}
        with (
            closing(work.reader.plain_views([sources[image] for image in images])) as views,
            closing(encoder.encode(plan, relit_views(views))) as tokens,
        ):
            in_other_light = places_of(tokens)
            for label, frames in scenes.items():
                own = stacked(in_other_light, len(originals[label]))
                places, members = summarised(frames, own, originals[label])
                samples[label] = SceneSample(self._images[label], frames, members, places)
        return samples

    def _lone_scenes(self) -> dict[int, Floats]:
        """One frame cannot show that a camera is fixed, but another class may, even a later one."""
        if self._is_first_image:
            return self._lone
        in_task = self._scenes | self._lone
        return {
            label: frame
            for label, frame in self._lone.items()
            if any(is_one_scene(frame, own) for other, own in in_task.items() if other != label)
        }
