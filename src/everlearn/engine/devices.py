"""Choosing a device, and telling when one has run out of memory."""

import logging
import re
import warnings
from functools import cache

import torch

from everlearn.errors import EverlearnError, SettingError, cause_of
from everlearn.ranks import local_rank, world_size

# Only CUDA's allocator has an error of its own. The CPU's, Tegra's and cuBLAS's are known by text.
NO_MEMORY = re.compile(
    r"DefaultCPUAllocator|out of memory|bad_alloc|_ALLOC_FAILED|NVML_SUCCESS == r INTERNAL ASSERT"
)

log = logging.getLogger(__name__)


def device_named(name: str) -> torch.device:
    """A GPU always gets its index, which the torch of JetPack 6 needs to say what is free."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not (asked := re.fullmatch(r"auto|cuda(?::(\d+))?", str(name))):
        raise SettingError(f"There is no device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    count = torch.cuda.device_count()
    usual = local_rank() if world_size() > 1 or not count else torch.cuda.current_device()
    if (index := int(asked[1] or usual)) >= count:
        raise EverlearnError(f"torch sees no GPU cuda:{index} on this machine. Use --device cpu.")
    if (failure := _failure(device := torch.device("cuda", index))) is None:
        return device
    if name != "auto":
        raise EverlearnError(
            f"This torch cannot use the GPU ({failure}). Install one that was built for it, or use "
            "--device cpu."
        )
    log.warning("Running on the CPU, as this torch cannot use the GPU (%s).", failure)
    return torch.device("cpu")


def ran_out_of_memory(error: BaseException | None) -> bool:
    """Also where it was the cause of another error, which would then blame a sound file."""
    if error is None:
        return False
    by_text = isinstance(error, RuntimeError) and NO_MEMORY.search(str(error))
    by_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return bool(by_text or by_type or ran_out_of_memory(error.__cause__))


@cache
def _failure(device: torch.device) -> str | None:
    """A build may lack this GPU's kernels, or be unable to load the solver that heads need."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the very thing that is then reported
            square = torch.eye(2, dtype=torch.float32, device=device)
            torch.linalg.cholesky(square @ square).sum().item()
    except RuntimeError as error:
        if ran_out_of_memory(error):
            raise
        return cause_of(error)[:200]
    return None
