"""Time a whole `cps` task beside its authors' program, or else a textbook CPS-Prompt.

    python benchmarks/speed.py --shape vit-tiny --authors CLONE

All run in turns, on the same weights and made-up JPEGs.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import textbook
import torch
from authors import Authors
from PIL import Image
from safetensors.torch import save_file
from turns import race

from everlearn import Learner
from everlearn.encoders.architecture import block_names
from everlearn.encoders.weights import load_weights
from everlearn.methods.backbone import choose_device
from everlearn.runtime.machine import matmul_gflops

SHAPES = {"vit-tiny": (192, 16), "dinov2-small": (384, 14)}
BACKBONES = {"vit-tiny": "vit-tiny", "dinov2-small": "facebook/dinov2-small"}
CLASSES = 4
OURS = {
    "float32": {"precision": "float32"},
    "default": {},
    "reusing": {"settings": {"training.reused_views": 2}},
}


def fill(vit, weights):
    """Give the textbook's ViT a backbone's real weights."""

    def read(name):
        return torch.from_numpy(weights.read(name))

    layers = {"patch_embed.proj": ["embed.projection"], "norm": ["norm"]}
    for index, block in enumerate(block_names(weights.shape)):
        for theirs, ours in {
            "norm1": ["attention_norm"],
            "attn.qkv": ["query", "key", "value"],
            "attn.proj": ["output"],
            "norm2": ["mlp_norm"],
            "mlp.fc1": ["expand"],
            "mlp.fc2": ["contract"],
        }.items():
            layers[f"blocks.{index}.{theirs}"] = [f"{block}.{name}" for name in ours]
    tensors = {
        f"{theirs}.{kind}": torch.cat([read(f"{name}.{kind}") for name in ours])
        for theirs, ours in layers.items()
        for kind in ("weight", "bias")
    }
    tensors["cls_token"] = read("embed.special")
    tensors["pos_embed"] = torch.cat([0 * tensors["cls_token"], read("embed.positions")])
    vit.load_state_dict({name: tensors[name].view_as(at) for name, at in vit.state_dict().items()})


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
    """By name: what learns the task, and what predicts one photo. The baseline is first."""
    vit = textbook.ViT(*SHAPES[args.shape])
    if not args.random_weights:
        fill(vit, load_weights(BACKBONES[args.shape], textbook.SIZE))
    write_backbone(folder, vit)
    files, labels = write_photos(folder, args.images)
    name = "the authors' program" if args.authors else "textbook"
    theirs = (
        Authors(args.authors, vit, CLASSES) if args.authors else textbook.CpsPrompt(vit, CLASSES)
    )
    tasks = {name: partial(theirs.to(args.device).learn, files, torch.tensor(labels), args.epochs)}
    answers = {name: partial(theirs.predict, files[0])}

    def first_task(learner):
        learner.undo()
        learner.learn(files, labels, epochs=args.epochs)

    for name in args.ours:
        cps = Learner(folder, method="cps", size=textbook.SIZE, device=args.device, **OURS[name])
        cps.learn(files[:CLASSES], labels[:CLASSES], epochs=3)
        tasks[name], answers[name] = partial(first_task, cps), partial(cps.predict, files[0])
    return tasks, answers


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", choices=SHAPES, default="vit-tiny")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--ours", nargs="+", choices=OURS, default=list(OURS))
    parser.add_argument("--authors", type=Path, help="a clone of laymond1/cps-prompt")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def main(args):
    with TemporaryDirectory() as folder:
        tasks, answers = contenders(args, Path(folder))
        race(f"A task of {args.images} images and {args.epochs} epochs", tasks, args.rounds)
        print(f"  {'floor':28}{floor_seconds(args):8.4f} s")
        race("One photo", answers, 10 * args.rounds)


if __name__ == "__main__":
    main(arguments())
