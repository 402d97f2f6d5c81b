"""A moving average of the weights."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from engine.model.buffers import Buffers


class MovingAverage(AveragedModel):
    """Torch's own, except that it leaves caches alone: it pairs buffers by position, and fails when a cache grows."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
        self.followed, self.following = Buffers(model), Buffers(self.module)

    def update_parameters(self, model: nn.Module) -> None:
        with_own_buffers: Any = SimpleNamespace(parameters=model.parameters, buffers=self.module.buffers)
        super().update_parameters(with_own_buffers)
        self.following.restore(self.followed.current())
