"""Holding random numbers still, so that a sample gets the same ones in any batch."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

NOISE = ("bernoulli", "rand", "rand_like", "randn", "randn_like", "normal", "uniform", "exponential")
CHOICES = ("randint", "randint_like", "random", "multinomial", "randperm", "_sample_dirichlet", "_standard_gamma")


class SteadyDraws(TorchDispatchMode):
    """Every element of a random draw gets the same value, whatever the draw's shape."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: set[str] = set()

    @property
    def may_mix(self) -> bool:
        return bool(self.seen & set(CHOICES))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__.removesuffix("_")
        if name not in NOISE + CHOICES:
            return function(*args, **kwargs or {})
        self.seen.add(name)
        torch.default_generator.manual_seed(0)
        result = function(*args, **kwargs or {})
        if name == "randperm":
            return result.copy_(torch.arange(len(result)))
        if name in CHOICES and not result.is_floating_point():
            return result.fill_(result.flatten()[0].item()) if result.numel() else result
        return result.fill_(1 if name == "bernoulli" else 0.5)
