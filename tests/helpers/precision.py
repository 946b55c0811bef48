"""Backbones that are wide enough for int8, and learners on them."""

import numpy as np

from everlearn import Learner
from everlearn.encoders.precision import LEAST_WIDTH
from helpers.models import QUICK
from helpers.pictures import tinted

WIDE = {"embed_dim": LEAST_WIDTH, "depth": 6, "num_heads": 2}
TASK = tinted(range(3), 6)
TEST = tinted(range(3), 4, seed=1)


def wide_weights():
    """In timm's names, and larger than a fresh model's, whose blocks add too little to show."""
    width, rng = LEAST_WIDTH, np.random.default_rng(0)
    layers = {"patch_embed.proj": (width, 3, 8, 8), "norm": (width,)}
    for block in range(WIDE["depth"]):
        layers |= {
            f"blocks.{block}.norm1": (width,),
            f"blocks.{block}.attn.qkv": (3 * width, width),
            f"blocks.{block}.attn.proj": (width, width),
            f"blocks.{block}.norm2": (width,),
            f"blocks.{block}.mlp.fc1": (4 * width, width),
            f"blocks.{block}.mlp.fc2": (width, 4 * width),
        }

    def drawn(shape, mean=0):
        return rng.normal(mean, 0.045, shape).astype(np.float32)

    arrays = {"cls_token": drawn((1, 1, width)), "pos_embed": drawn((1, 17, width))}
    for name, shape in layers.items():
        arrays[f"{name}.weight"] = drawn(shape, mean=1 if "norm" in name else 0)
        arrays[f"{name}.bias"] = drawn(shape[:1])
    return arrays


def learner_on(backbone, method="auto", **options):
    settings = QUICK if method != "auto" else None
    return Learner(backbone, method=method, settings=settings, device="cpu", **options)


def taught_on(backbone, method="auto", **options):
    learner = learner_on(backbone, method, **options)
    learner.learn(TASK)
    return learner


def precision_of(learner):
    return learner._loaded.runtime.precision


def least_cosine(first, second):
    """Of the pairs of rows in two arrays, or in two tensors that need no gradient."""
    first, second = np.asarray(first), np.asarray(second)
    lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return ((first * second).sum(axis=-1) / lengths).min()
