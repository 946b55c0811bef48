"""The encoder on torch."""

import onnxruntime
import pytest
import torch
from helpers.faults import failing
from helpers.pictures import tinted

from everlearn import EverlearnError, Learner
from everlearn.encoders import checkpoint
from everlearn.train.encoder import TorchEncoder


def test_every_allocators_failure_gets_the_usual_message(model, cps_model, backbone, monkeypatch):
    def too_much(*given, **named):
        torch.empty(2**55)

    tegras = RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp"')
    onnx_runtimes = Exception("Failed to allocate memory for requested buffer of size 4096")
    numpys = failing(MemoryError("Unable to allocate 32.0 PiB for an array"))
    for allocate in (too_much, failing(tegras), failing(onnx_runtimes), numpys):
        with monkeypatch.context() as patch:
            patch.setattr(TorchEncoder, "pixels", allocate)
            patch.setattr(onnxruntime.InferenceSession, "run", allocate)
            for path in (model, cps_model):
                with pytest.raises(EverlearnError, match="ran out of memory"):
                    Learner.load(path, device="cpu").predict(tinted([0], 1)[0])
            patch.setattr(checkpoint, "safe_open", allocate)
            with pytest.raises(EverlearnError, match="ran out of memory"):
                Learner(backbone)
