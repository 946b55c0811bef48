"""Any timm network, frozen, as the source of a query or a reference."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from everlearn.encoders.config import Normalisation
from everlearn.encoders.locate import locate
from everlearn.errors import EverlearnError, cause_of, needing

# A layer's input and output, the residual beside them, and the library's working copies.
LIVE_OUTPUTS = 6


class TimmNetwork:
    """Pixels as the backbone takes them [B, 3, size, size] -> features of its width [B, D]."""

    def __init__(
        self, name: str, setting: str, width: int, given: Normalisation, device: torch.device
    ) -> None:
        """`setting` is the one that named the network, for messages."""
        self.model, self.sha256 = _load(name, setting)
        self.model.float().eval().requires_grad_(False).to(device)
        config: dict[str, Any] = self.model.pretrained_cfg
        self.size = tuple(config["input_size"][1:])

        def per_channel(values: Sequence[float]) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)[:, None, None]

        # These turn the backbone's normalisation into the network's own.
        own_mean, own_std = per_channel(config["mean"]), per_channel(config["std"])
        self.scale = per_channel(given.std) / own_std
        self.shift = (per_channel(given.mean) - own_mean) / own_std
        own_width, largest = self._probe(device)
        self.image_bytes = LIVE_OUTPUTS * largest
        self.projection: Tensor | None = None
        if own_width != width:
            # NumPy keeps the stream of this generator alone the same in all its versions.
            drawn = np.random.RandomState(0).normal(0, own_width**-0.5, (own_width, width))
            self.projection = torch.from_numpy(drawn).to(self.scale)

    def __deepcopy__(self, memo: object) -> "TimmNetwork":
        return self  # it never changes, so copies of a `Network` share it

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        if pixels.shape[2:] != self.size:
            pixels = F.interpolate(pixels, self.size, mode="bicubic", antialias=True)
        features = self._pooled(pixels * self.scale + self.shift)
        return features if self.projection is None else features @ self.projection

    def _pooled(self, pixels: Tensor) -> Tensor:
        features = self.model.forward_features(pixels)
        if features.ndim != 4:  # tokens, which only the model knows how to read
            return self.model.forward_head(features, pre_logits=True)
        channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        return features.mean(dim=(1, 2) if channels_last else (2, 3))

    @torch.no_grad()
    def _probe(self, device: torch.device) -> tuple[int, int]:
        """The width of its features, and the bytes of an image's largest output in any layer."""
        blank = torch.zeros(1, 3, *self.size, dtype=torch.float32, device=device)
        sizes = [blank.nbytes]

        def record(layer: nn.Module, inputs: object, output: object) -> None:
            sizes.append(output.nbytes if isinstance(output, Tensor) else 0)

        hooks = [layer.register_forward_hook(record) for layer in self.model.modules()]
        width = self._pooled(blank).shape[1]
        for hook in hooks:
            hook.remove()
        return width, max(sizes)


def _load(name: str, setting: str) -> tuple[Any, str]:
    """The model, and the hash of its weights."""
    with needing("timm", f"{setting}={name}"):
        import timm
    try:
        weights = locate(name, vet=lambda folder: None, flag=setting).weights
        model = timm.create_model(f"local-dir:{weights.parent}", pretrained=True, num_classes=0)
    except EverlearnError:
        raise
    except Exception as error:  # timm fails in many ways on what is not its own
        raise EverlearnError(
            f"Cannot use {name} as {setting}: {cause_of(error)}. Give a timm model's name, or a "
            "folder with its config.json and weights."
        ) from error
    digest = hashlib.sha256()
    for _, tensor in sorted(model.state_dict().items()):
        digest.update(tensor.numpy().tobytes())
    return model, digest.hexdigest()
