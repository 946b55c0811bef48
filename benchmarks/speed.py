"""Time a whole `cps` task, and predictions by `auto`, beside a textbook CPS-Prompt and the peers.

All run in turns, on the same random weights and made-up JPEGs. A shared machine's speed drifts, so
the figure to trust is the median of each round's ratio.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import peers
import textbook
import torch
from PIL import Image
from safetensors.torch import save_file

from everlearn import Learner
from everlearn.core.loaded_model import LoadedModel
from everlearn.export import writing
from everlearn.methods.backbone import choose_device
from everlearn.model.file_format import read_model
from everlearn.runtime.machine import matmul_gflops
from everlearn.runtime.runtime import Runtime

SHAPES = {"vit-tiny": (192, 16), "dinov2-small": (384, 14)}
CLASSES = 4


def write_backbone(folder, vit):
    save_file(vit.state_dict(), folder / "model.safetensors")
    config = {
        "architecture": "vit_tiny_patch16_224",
        "model_args": {"num_heads": vit.cls_token.shape[-1] // 64},
        "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3},
    }
    (folder / "config.json").write_text(json.dumps(config))


def write_photos(folder, count):
    rng, files = np.random.default_rng(0), [folder / f"{number}.jpg" for number in range(count)]
    for file in files:
        Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype="uint8")).resize((640, 480)).save(
            file
        )
    return files, [number % CLASSES for number in range(count)]


def floor_seconds(args):
    """Of the matrix products that a task cannot do without, at this machine's float32 rate."""
    width, patch = SHAPES[args.shape]
    patches = (textbook.SIZE // patch) ** 2

    def blocks(tokens, attention_products=2):
        return (textbook.DEPTH - 1) * tokens * width * (12 * width + attention_products * tokens)

    whole, kept = blocks(patches + 1), 1 + patches - int(textbook.DROP * patches)
    prompting = int(textbook.PROMPT_SHARE * args.epochs)
    an_image = (
        args.epochs * (patches * width * 3 * patch**2 + whole)
        + prompting * (blocks(kept) + blocks(kept, attention_products=4))
        + (args.epochs - prompting) * whole
    )
    return 2 * args.images * an_image / matmul_gflops(choose_device(args.device)) / 1e9


def contenders(args, folder):
    """By name: what learns the task, and what predicts some files. The baseline is first."""
    vit = textbook.ViT(*SHAPES[args.shape])
    write_backbone(folder, vit)
    files, labels = write_photos(folder, args.images)
    networks = {"authors": peers.Authors(args.authors, vit, CLASSES)} if args.authors else {}
    networks["textbook"] = textbook.CpsPrompt(vit, CLASSES)
    tasks, one, many = {}, {}, {}
    for name, network in networks.items():
        tasks[name] = partial(
            network.to(args.device).learn, files, torch.tensor(labels), args.epochs
        )
        one[name] = partial(network.predict, files[0])
    for precision in args.precisions:
        new = partial(Learner, folder, device=args.device, precision=precision)
        cps, auto = new(method="cps"), new(method="auto")
        auto.learn(files[:CLASSES], labels[:CLASSES])

        def first_task(cps=cps):
            cps.learn(files, labels, epochs=args.epochs)
            cps.undo()

        tasks[precision] = first_task
        one[precision], many[precision] = (partial(auto.predict, at) for at in (files[0], files))
    if args.openvino:
        auto.save(saved := folder / "auto.safetensors")
        loaded = LoadedModel.of(read_model(saved), Runtime.of(precision="float32"), path=saved)
        for precision in writing.PRECISIONS:
            writing.export(loaded, file := folder / "auto.onnx", opset=17, precision=precision)
            name = f"OpenVINO {precision}"
            one[name] = partial(peers.openvino_answers(file, bulk=False), files[:1])
            many[name] = partial(peers.openvino_answers(file, bulk=True), files)
    return tasks, one, many


def race(title, works, rounds):
    def seconds(work):
        time.sleep(0.02)  # until the last one's threads have stopped spinning
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    for work in works.values():  # once untimed, as it may build a graph
        work()
    times = np.array([list(map(seconds, works.values())) for _ in range(rounds)])
    print(title)
    for name, own in zip(works, times.T, strict=True):
        least, median, most = np.quantile(times[:, 0] / own, [0, 0.5, 1])
        print(f"  {name:18}{np.median(own):8.3f} s{median:7.2f}x  ({least:.2f} to {most:.2f})")


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="vit-tiny")
    parser.add_argument("--precisions", nargs="+", default=["float32", "auto"])
    parser.add_argument("--authors", type=Path, help="a clone of laymond1/cps-prompt")
    parser.add_argument("--openvino", action="store_true", help="which must be installed")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def main(args):
    with TemporaryDirectory() as folder:
        tasks, one, many = contenders(args, Path(folder))
        race(f"A task of {args.images} images and {args.epochs} epochs", tasks, args.rounds)
        print(f"  {'floor':18}{floor_seconds(args):8.3f} s")
        race("One image", one, 10 * args.rounds)
        race(f"{args.images} images at once", many, args.rounds)


if __name__ == "__main__":
    main(arguments())
