"""The stored files of released formats, and what they answered."""

import json

from everlearn import Learner
from helpers.paths import DATA

FORMAT_1 = DATA / "format-1"
LIVES = json.loads((FORMAT_1 / "lives.json").read_text())
MODELS = [name for name in LIVES if not name.endswith(".onnx")]
FORMAT_2 = FORMAT_1.with_name("format-2")
LIVES_2 = json.loads((FORMAT_2 / "lives.json").read_text())
FORMAT_3 = FORMAT_1.with_name("format-3")
LIVES_3 = json.loads((FORMAT_3 / "lives.json").read_text())
# Each model of a later format than the first, as "format-2/cps", with what it answered.
LATER_LIVES = {
    f"{folder.name}/{name}": life
    for folder, lives in ((FORMAT_2, LIVES_2), (FORMAT_3, LIVES_3))
    for name, life in lives.items()
    if not name.endswith(".onnx")
}
# The models that open and learn on without torch. Of the other two of `auto`, one still trains
# prompts in its next task, and one has a head of torch's.
FROZEN = [
    name
    for name in MODELS
    if name.startswith(("auto", "slda", "ncm"))
    and name not in ("auto-later-share", "auto-projection")
]
LATER_FROZEN = [name for name in LATER_LIVES if not name.endswith("cps")]


def weights_of(name, backbone):
    """The backbone that a stored model of format 1 was taught on."""
    return FORMAT_1.parent / "dinov2" if LIVES[name]["backbone"] == "dinov2" else backbone


def load_format_1(name, backbone):
    return Learner.load(FORMAT_1 / f"{name}.safetensors", backbone=weights_of(name, backbone))


def load_later(name, **options):
    path = DATA / f"{name}.safetensors"
    return Learner.load(path, backbone=DATA / "dinov2", device="cpu", **options)


def load_format_2(name, **options):
    return load_later(f"format-2/{name}", **options)
