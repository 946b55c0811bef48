"""The time of `predict` on real photos, beside OpenVINO in float32 and in its own int8.

    python benchmarks/photo.py grocery --against OLD/src

The folder has `train/` and `test/`. `openvino` and `nncf` must be installed. OpenVINO runs an
export, which is the other version's if one is given. Decoding is included for all.
"""

import argparse
import os
import subprocess
import sys
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from turns import environment_of, python, race

SIZE, SMALLER_SIZE = 224, 196
CLASSES, MANY, CALIBRATION_PHOTOS = 10, 64, 100
ANSWERING = """
import sys
from everlearn import Learner
learner = Learner.load(sys.argv[1])
for line in sys.stdin:
    predictions = learner.predict(line.rstrip().split("\\t"))
    print(*(each.label for each in predictions), sep="\\t", flush=True)
"""


def everlearn_labels(source, model):
    """A function from files to their labels. Each version needs a process of its own."""
    words = [sys.executable, "-c", ANSWERING, model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(words, env=environment_of(source), text=True, **pipes)

    def labels(files):
        print(*files, sep="\t", file=process.stdin, flush=True)
        return process.stdout.readline().rstrip().split("\t")

    return labels


def pixels_of(file):
    with Image.open(file) as image:
        image.draft("RGB", (SIZE, SIZE))
        return np.asarray(image.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BICUBIC))[None]


def openvino_graphs(export, photos):
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = os.environ["NNCF_CI"] = "1"
    import nncf
    import openvino

    graph = openvino.Core().read_model(export)
    graph.reshape([1, SIZE, SIZE, 3])
    calibration = nncf.Dataset(photos[:CALIBRATION_PHOTOS], pixels_of)
    kind = nncf.ModelType.TRANSFORMER
    return {"float32": graph, "NNCF int8": nncf.quantize(graph, calibration, model_type=kind)}


def openvino_labels(graph, classes, hint):
    import openvino

    # Or it would choose bfloat16, where the processor has that. Its int8 layers stay so.
    settings = {"PERFORMANCE_HINT": hint, "INFERENCE_PRECISION_HINT": "f32"}
    queue = openvino.AsyncInferQueue(openvino.compile_model(graph, "CPU", settings))
    found = {}
    queue.set_callback(lambda done, file: found.update({file: done.get_tensor("label").data[0]}))

    def labels(files):
        for file in files:
            queue.start_async([pixels_of(file)], file)
        queue.wait_all()
        return [classes[found[file]] for file in files]

    return labels


def contenders(given, classes, folder):
    """By name, what answers for one photo and what answers for many. OpenVINO is first."""
    for name in classes:
        (folder / "taught").mkdir(exist_ok=True)
        (folder / "taught" / name).symlink_to((given.photos / "train" / name).resolve())
    learn = ["-m", "everlearn", "learn"]
    python(None, *learn, folder / "this", folder / "taught")
    python(None, *learn, folder / "smaller", folder / "taught", "--size", SMALLER_SIZE)
    python(given.against, *learn, folder / "other", folder / "taught")
    python(given.against, "-m", "everlearn", "export", folder / "other", folder / "other.onnx")

    one, many = {}, {}
    taught = [file for name in classes for file in (folder / "taught" / name).iterdir()]
    for name, graph in openvino_graphs(folder / "other.onnx", taught[::2]).items():
        one[f"OpenVINO {name}"] = openvino_labels(graph, classes, "LATENCY")
        many[f"OpenVINO {name}"] = openvino_labels(graph, classes, "THROUGHPUT")
    ours = {"the other version": (given.against, folder / "other")} if given.against else {}
    ours["the default"] = None, folder / "this"
    ours[f"size {SMALLER_SIZE}"] = None, folder / "smaller"
    for name, (source, model) in ours.items():
        one[name] = many[name] = everlearn_labels(source, model)
    return one, many


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("--against", type=Path, help="the src folder of another version")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    classes = sorted(each.name for each in (given.photos / "train").iterdir())[:CLASSES]
    files = [file for name in classes for file in sorted((given.photos / "test" / name).iterdir())]
    with TemporaryDirectory() as folder:
        one, many = contenders(given, classes, Path(folder))

        def next_photo(labels, photos):
            labels([next(photos)])

        works = {name: partial(next_photo, labels, cycle(files)) for name, labels in one.items()}
        race("One photo", works, 20 * given.rounds)
        works = {name: partial(labels, files[:MANY]) for name, labels in many.items()}
        race(f"{len(files[:MANY])} photos at once", works, given.rounds)
        print(f"Accuracy on {len(files)} photos")
        for name, labels in many.items():
            right = np.equal(labels(files), [file.parent.name for file in files])
            print(f"  {name:28}{right.mean():8.1%}")


if __name__ == "__main__":
    main()
