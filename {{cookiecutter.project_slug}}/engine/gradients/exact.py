"""For --deterministic: sums of gradients whose bits do not depend on the order of their terms.

Float32 terms are added in float64, which is exact unless they differ hugely in size, and are rounded once at the end.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engine.launch.world import World


class ExactSums:
    def __init__(self, parameters: list[nn.Parameter], world: World) -> None:
        self.parameters, self.world = parameters, world
        sizes = [as_real(parameter).numel() for parameter in parameters]
        self.all = torch.zeros(sum(sizes) + len(sizes), dtype=torch.float64, device=world.device)
        *self.sums, self.users = self.all.split([*sizes, len(sizes)])
        self.is_used = [False] * len(parameters)
        self.is_sparse = [False] * len(parameters)

    def take_gradients(self) -> None:
        """Move the latest micro-batch's gradients into the sums."""
        for number, parameter in enumerate(self.parameters):
            if parameter.grad is not None:
                self.sums[number] += as_real(parameter.grad.to_dense()).flatten()
                self.is_used[number], self.is_sparse[number] = True, parameter.grad.is_sparse
                parameter.grad = None

    def all_reduce(self) -> None:
        """A collective. Leave the total in .grad, or None where no rank had a gradient."""
        self.take_gradients()
        self.users.copy_(torch.tensor(self.is_used))
        if self.world.size > 1:
            dist.all_reduce(self.all)
        for number, users in enumerate(self.users.tolist()):
            if users:
                gradient = torch.empty_like(self.parameters[number])
                as_real(gradient).copy_(self.sums[number].view(as_real(gradient).shape))
                self.parameters[number].grad = gradient.to_sparse(1) if self.is_sparse[number] else gradient


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
