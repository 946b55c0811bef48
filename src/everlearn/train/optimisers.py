"""Adam and SGD, with clipping. Using `torch.optim` imports torch's compiler, about 150 MiB."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from everlearn.recipes.parts import Adam, Sgd

BETAS = (0.9, 0.999)
EPS = 1e-8


@dataclass
class _State:
    moments: list[Tensor]
    steps: int = 0


def _adam(weight: Tensor, gradient: Tensor, state: _State, rate: float) -> None:
    first, second = state.moments
    first.lerp_(gradient, 1 - BETAS[0])
    second.lerp_(gradient.square_(), 1 - BETAS[1])
    first_bias, second_bias = (1 - beta**state.steps for beta in BETAS)
    spread = (second / second_bias).sqrt_().add_(EPS)
    weight.addcdiv_(first, spread, value=-rate / first_bias)


def _sgd(rule: Sgd, weight: Tensor, gradient: Tensor, state: _State, rate: float) -> None:
    # Frozen rows share a tensor with trained ones. They get no gradient, and must not decay.
    gradient.addcmul_(weight, gradient != 0, value=rule.decay)
    [velocity] = state.moments
    weight.sub_(velocity.mul_(rule.momentum).add_(gradient), alpha=rate)


class Optimiser:
    """Adam or SGD. It copies a weight at its first update, so that models may share the rest."""

    def __init__(
        self, rule: Adam | Sgd, clip: float, factors: Mapping[Tensor, float] | None = None
    ) -> None:
        """`factors` are for the weights whose rate is a multiple of the others'."""
        self.rule = rule
        self.clip = clip
        self._factors = factors or {}
        self._update = partial(_sgd, rule) if isinstance(rule, Sgd) else _adam
        self.states: dict[Tensor, _State] = {}

    @torch.no_grad()
    def step(self, weights: Sequence[Tensor], rate: float) -> None:
        """Update the weights that have a gradient, and clear it."""
        gradients = {weight: weight.grad for weight in weights if weight.grad is not None}
        if self.clip:
            norms = torch.stack([torch.linalg.vector_norm(each) for each in gradients.values()])
            scale = (self.clip / (torch.linalg.vector_norm(norms) + 1e-6)).clamp(max=1)
            for gradient in gradients.values():
                gradient *= scale
        for weight, gradient in gradients.items():
            if weight not in self.states:
                weight.data = weight.data.clone()
                moments = [torch.zeros_like(weight) for _ in range(self.rule.moments)]
                self.states[weight] = _State(moments)
            self.states[weight].steps += 1
            self._update(weight, gradient, self.states[weight], rate * self._factors.get(weight, 1))
            weight.grad = None

    def arrays(self, weights: Sequence[Tensor]) -> dict[str, NDArray[Any]]:
        """Each of these weights that was updated, and its state, by its place among them."""
        arrays = {}
        for place, weight in enumerate(weights):
            if (state := self.states.get(weight)) is not None:
                arrays[f"{place}.steps"] = np.array(state.steps)
                for number, tensor in enumerate([weight.detach(), *state.moments]):
                    arrays[f"{place}.{number}"] = tensor.cpu().contiguous().numpy()
        return arrays

    def restore(self, weights: Sequence[Tensor], arrays: Mapping[str, NDArray[Any]]) -> None:
        """Put back the weights and states that `arrays` gave."""
        for place, weight in enumerate(weights):
            if f"{place}.steps" in arrays:
                stored = (arrays[f"{place}.{number}"] for number in range(1 + self.rule.moments))
                weight.data, *moments = (torch.from_numpy(each).to(weight) for each in stored)
                self.states[weight] = _State(moments, int(arrays[f"{place}.steps"]))
