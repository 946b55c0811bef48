"""Adam with gradient clipping. Using `torch.optim` imports torch's compiler, about 150 MiB."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

BETAS = (0.9, 0.999)
EPS = 1e-8


@dataclass
class _Moments:
    first: Tensor
    second: Tensor
    steps: int = 0


class Adam:
    def __init__(self, weights: Iterable[Tensor], clip: float) -> None:
        self.clip = clip
        self.moments = {
            weight: _Moments(torch.zeros_like(weight), torch.zeros_like(weight))
            for weight in weights
        }

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Update the weights that have a gradient, and clear it."""
        gradients = {weight: weight.grad for weight in self.moments if weight.grad is not None}
        norms = torch.stack([torch.linalg.vector_norm(each) for each in gradients.values()])
        scale = (self.clip / (torch.linalg.vector_norm(norms) + 1e-6)).clamp(max=1)
        for weight, gradient in gradients.items():
            gradient *= scale
            moments = self.moments[weight]
            moments.steps += 1
            moments.first.lerp_(gradient, 1 - BETAS[0])
            moments.second.lerp_(gradient.square_(), 1 - BETAS[1])
            first_bias, second_bias = (1 - beta**moments.steps for beta in BETAS)
            spread = (moments.second / second_bias).sqrt_().add_(EPS)
            weight.addcdiv_(moments.first, spread, value=-rate / first_bias)
            weight.grad = None
