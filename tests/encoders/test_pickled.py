"""Reading pickled weights, which torch writes, without torch."""

import io
import os
import pickle
import subprocess
import sys
import zipfile
from collections import OrderedDict

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from helpers.models import write_backbone
from safetensors.torch import save_file

from everlearn import EverlearnError
from everlearn.encoders.checkpoint import Checkpoint
from everlearn.encoders.config import Unsupported
from everlearn.encoders.weights import load_weights


@pytest.fixture
def pickled(torch_weights, tmp_path):
    """Where the pickle of a backbone goes, beside its configuration."""
    (write_backbone(tmp_path / "vit", torch_weights) / "model.safetensors").unlink()
    return tmp_path / "vit" / "pytorch_model.bin"


def hash_of(path):
    return load_weights(str(path)).record.sha256


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_a_pickle_gives_the_same_weights_as_safetensors(
    torch_weights, pickled, dtype, zipped, tmp_path
):
    rounded = {name: tensor.to(dtype) for name, tensor in torch_weights.items()}
    saved = OrderedDict(rounded)
    saved._metadata = {"": {"version": 1}}  # as a module's `state_dict` has
    saved["cls_token"] = torch.nn.Parameter(saved["cls_token"])
    saved["blocks.0.mlp.fc1.weight"] = saved["blocks.0.mlp.fc1.weight"].T.contiguous().T
    shared = torch.stack([saved["norm.weight"], saved["norm.bias"]], dim=1)
    saved["norm.weight"], saved["norm.bias"] = shared.unbind(1)
    torch.save(saved, pickled, _use_new_zipfile_serialization=zipped)
    safe = write_backbone(tmp_path / "safe", torch_weights)
    save_file(rounded, safe / "model.safetensors")
    assert hash_of(pickled.parent) == hash_of(safe)


def test_a_pickled_backbone_learns_without_torch(torch_weights, pickled, photos):
    torch.save(torch_weights, pickled)
    program = """
import sys
sys.modules["torch"] = None
from everlearn import Learner

learner = Learner(sys.argv[1])
learner.learn(sys.argv[2])
print(learner.evaluate(sys.argv[3]).accuracy)
"""
    command = [sys.executable, "-c", program, pickled, photos / "first", photos / "test"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "1.0\n", done.stderr


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("form", ["zipped", "before 1.6", "bare"])
def test_a_pickle_cannot_run_code(torch_weights, pickled, form, tmp_path):
    hostile = torch_weights | {"head.bias": Call(os.mkdir, str(tmp_path / "ran"))}
    if form == "bare":
        pickled.write_bytes(pickle.dumps(hostile["head.bias"]))
    else:
        torch.save(hostile, pickled, _use_new_zipfile_serialization=form == "zipped")
    with pytest.raises(EverlearnError, match="mkdir, which is no tensor"):
        hash_of(pickled)
    assert not (tmp_path / "ran").exists()


def write_one_tensor(path, kind=torch.FloatStorage, offset=0, shape=(5,), strides=(1,), size=40):
    """A file as `torch.save` writes it, but saying anything of a storage of zeros."""
    storage, content = object(), io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", kind, "0", "cpu", 10) if value is storage else None

    tensor = Call(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides, False, {})
    Pickler(content, 2).dump({"norm.bias": tensor})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", content.getvalue())
        archive.writestr("archive/data/0", bytes(size))


@pytest.mark.parametrize(
    "lie",
    [
        {"kind": "object"},
        {"offset": 6},
        {"offset": -1},
        {"shape": (11,)},
        {"strides": (3,)},
        {"strides": (-1,)},
        {"size": 0},
        {"shape": (10**6,), "strides": (0,)},
    ],
    ids=str,
)
def test_a_tensor_must_be_numbers_within_its_storage(pickled, lie):
    write_one_tensor(pickled)
    assert np.array_equal(Checkpoint(pickled).read("norm.bias"), np.zeros(5))
    write_one_tensor(pickled, **lie)
    with pytest.raises(Unsupported, match=r"outside its storage|storage of"):
        Checkpoint(pickled).read("norm.bias")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("kept", [0, 100, 20_000, -100])
def test_a_cut_pickle_is_refused(torch_weights, pickled, zipped, kept):
    torch.save(torch_weights, pickled, _use_new_zipfile_serialization=zipped)
    pickled.write_bytes(pickled.read_bytes()[:kept])
    with pytest.raises(EverlearnError, match="not a whole weights file"):
        hash_of(pickled)


@pytest.mark.parametrize("content", [[1], {"epoch": 3}, {"model": {"cls_token": torch.ones(1)}}])
def test_a_pickle_of_more_than_tensors_is_refused_in_plain_words(pickled, content):
    torch.save(content, pickled)
    with pytest.raises(EverlearnError, match="dictionary of tensors"):
        hash_of(pickled)
