"""The processor time of `watch` on footage whose light and noise change in every frame.

    python benchmarks/watch.py car-detection.mp4 empty=0-4 car=4.7-7.7 --against OLD/src

Each NAME=START-END teaches a class from those seconds. The events are compared with those that come
if the model is run on every frame. With --against, another version's source is timed in turns.
"""

import argparse
import subprocess
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from box import FFMPEG, OUTDOORS
from turns import python

from everlearn import Learner
from everlearn.video import watching
from everlearn.video.debouncing import Debouncer
from everlearn.video.frames import frame_pixels
from everlearn.video.sources import open_source

TIMED = """
import sys, time
from everlearn import Learner
learner = Learner.load(sys.argv[1])
next(learner.watch(sys.argv[2]))
start = time.process_time()
list(learner.watch(sys.argv[2]))
print(time.process_time() - start)
"""


def events_of(learner, clip):
    """Each with the time of the frame that brought it out."""
    times = []

    def noting(*given):
        for frame in open_source(*given):
            times.append(frame.time)
            yield frame

    watching.open_source = noting
    return [(event, times[-1]) for event in learner.watch(clip)]


def events_of_every_frame(learner, clip):
    """Also the clip's length."""
    info, debouncer, events = learner.info(), Debouncer(), []
    for frame in open_source(clip):
        [prediction] = learner.predict(frame_pixels(frame.image, info.size, info.region), top=2)
        if event := debouncer.update(frame, prediction):
            events.append((event, frame.time))
    return events, frame.time + frame.duration


def show(title, events):
    words = (f"{'?' if at.unknown else at.label} {at.time:.2f}/{told:.2f}" for at, told in events)
    print(f"{title:12}", " | ".join(words))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clip", type=Path)
    parser.add_argument("classes", nargs="+", metavar="NAME=START-END")
    parser.add_argument("--against", type=Path, help="the src folder of another version")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    versions = {"this": None} | ({"other": given.against} if given.against else {})
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        clip = folder / "outdoors.mp4"
        subprocess.run([*FFMPEG, "-i", given.clip, "-vf", OUTDOORS, "-an", clip], check=True)
        for number, each in enumerate(given.classes):
            name, _, seconds = each.partition("=")
            start, end = seconds.split("-")
            (folder / "taught" / name).mkdir(parents=True, exist_ok=True)
            cut = ["-i", clip, "-ss", start, "-to", end, folder / "taught" / name / f"{number}.mp4"]
            subprocess.run([*FFMPEG, *cut], check=True)
        for name, source in versions.items():
            python(source, "-m", "everlearn", "learn", folder / name, folder / "taught")

        learner = Learner.load(folder / "this")
        print("Each event, with when it began and when it was told:")
        expected, length = events_of_every_frame(learner, clip)
        show("every frame", expected)
        show("watch", events_of(learner, clip))
        times = {name: [] for name in versions}
        for _ in range(given.rounds):
            for name, source in versions.items():
                times[name].append(float(python(source, "-c", TIMED, folder / name, clip)) / length)
        for name, own in times.items():
            print(f"{name} version: {median(own):.3f} s for each second of video")


if __name__ == "__main__":
    main()
