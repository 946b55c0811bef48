"""Two processes under torchrun, on loopback, against one."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from helpers import torchrun_worker
from helpers.faults import failing
from helpers.models import answering, same
from helpers.paths import ROOT
from safetensors.torch import load_file
from torch.testing import assert_close

from everlearn import EverlearnError, Learner
from everlearn.runtime import processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback")


@pytest.fixture(scope="module")
def out(backbone, data_set, tmp_path_factory):
    out = tmp_path_factory.mktemp("torchrun")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        place = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *place]
    done = subprocess.run(
        [*torchrun, "--module", torchrun_worker.__name__, backbone, data_set, out],
        cwd=ROOT / "tests",
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return out


def test_gradients_and_statistics_are_those_of_one_process(out, backbone):
    first, second = (torch.load(out / f"{rank}.pt", weights_only=True) for rank in range(2))
    for method, (gradients, tensors) in torchrun_worker.learn_all(backbone).items():
        assert bool(gradients) == (method not in ("slda", "ranpac"))
        assert_close(first[method][0], gradients, atol=1e-5, rtol=1e-3, msg=method)
        for name, tensor in answering(tensors).items():
            scale = float(tensor.abs().max()) if tensor.numel() else 0
            # Parts keep their rows in 8 bits, where a last digit may round the other way.
            assert_close(first[method][1][name], tensor, atol=2e-3 * scale, rtol=0, msg=name)
        assert same(first[method][1], second[method][1])
    assert all("different models, images" in each["refusal"] for each in (first, second))


def test_the_commands_write_and_print_once(out, backbone, data_set, tensors_of):
    learned, benched = map(json.loads, (out / "0.txt").read_text().splitlines())
    assert (out / "1.txt").read_text() == ""
    assert (learned["images"], benched["runs"][0]["environment"]["processes"]) == (25, 2)
    alone = Learner(backbone, method="cps", device="cpu")
    alone.learn(data_set / "train", epochs=3)
    assert_close(load_file(out / "model")["head.weight"].numpy(), tensors_of(alone)["head.weight"])


@pytest.mark.parametrize("joined", [False, True])
def test_a_process_group_that_times_out_says_what_happened(joined, monkeypatch):
    late = failing(RuntimeError("Timed out waiting 1800000ms for recv operation to complete"))
    monkeypatch.setattr(processes, "world_size", lambda: 2)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: joined)
    for call in ("init_process_group", "all_gather_object"):
        monkeypatch.setattr(torch.distributed, call, late)
    with pytest.raises(EverlearnError, match=r"Timed out.*another writer"):
        processes.ProcessGroup("cpu").all_gather(0)
