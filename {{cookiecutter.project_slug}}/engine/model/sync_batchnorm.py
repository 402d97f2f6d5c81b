"""BatchNorm over all ranks. Unlike torch's it runs over gloo too, and leaves out an idle rank's repeated samples."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engine.base.errors import UserError
from engine.base.private import BatchNorm


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return SumOverRanks.apply(gradients[0].contiguous())


class SharedBatchNorm(BatchNorm):
    is_repeat = False  # of the micro-batch that it is about to see

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            own = self.running_mean is None
            return nn.functional.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, own, 0, self.eps
            )
        rows = x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))  # channels last
        others, share = list(range(x.dim() - 1)), 0 if self.is_repeat else 1
        own_count = rows.new_full((1,), x.numel() / x.shape[1])
        totals = SumOverRanks.apply(torch.cat([rows.sum(others), own_count]) * share)
        count = totals[-1].detach()
        mean = totals[:-1] / count
        variance = SumOverRanks.apply((rows - mean).square().sum(others) * share) / count
        self.track(mean.detach(), variance.detach() * count / (count - 1).clamp(min=1))
        normalised = (rows - mean) * (variance + self.eps).rsqrt()
        if self.affine:
            normalised = normalised * self.weight + (0 if self.bias is None else self.bias)
        return normalised.movedim(-1, 1).to(x.dtype)

    def track(self, mean: Tensor, variance: Tensor) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += 1
        momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), momentum)
        self.running_var.lerp_(variance.to(self.running_var.dtype), momentum)


def share_batchnorm(model: nn.Module, every_layer: bool) -> None:
    """Convert the model's SyncBatchNorm layers in place, and with `every_layer` its plain ones too."""
    plain = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, SharedBatchNorm)
    for name, module in model.named_modules():
        if type(module) is nn.SyncBatchNorm or (every_layer and type(module) in plain):
            module.__class__ = SharedBatchNorm  # type: ignore[assignment]
        elif every_layer and isinstance(module, BatchNorm) and not isinstance(module, nn.modules.lazy.LazyModuleMixin):
            kind = type(module).__name__
            raise UserError(f"--sync-batchnorm cannot convert {name}, a {kind}. Use torch's own BatchNorm layers.")
