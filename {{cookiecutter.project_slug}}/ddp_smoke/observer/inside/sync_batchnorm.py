"""SyncBatchNorm on the CPU, where torch refuses it. As on GPUs, it has a collective in forward and one in backward."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_smoke.observer.inside.patching import wrap


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        context.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return SumOverRanks.apply(gradients[0], context.group), None


def forward(old: Any, self: Any, input: torch.Tensor) -> torch.Tensor:
    if not (self.training and dist.is_initialized() and dist.get_world_size(self.process_group) > 1):
        return torch.nn.modules.batchnorm._BatchNorm.forward(self, input)
    values = input.movedim(1, -1).double()
    rows = values.flatten(end_dim=-2)
    sums = torch.stack([torch.ones_like(rows).sum(0), rows.sum(0), rows.square().sum(0)])
    count, total, squares = SumOverRanks.apply(sums, self.process_group)
    mean = total / count
    variance = squares / count - mean.square()
    if self.track_running_stats:
        self.num_batches_tracked += 1
        momentum = 1 / self.num_batches_tracked.item() if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.detach().to(self.running_mean), momentum)
        self.running_var.lerp_((variance * count / (count - 1)).detach().to(self.running_var), momentum)
    output = (values - mean) * (variance + self.eps).rsqrt()
    if self.affine:
        output = output * self.weight + self.bias
    return output.movedim(-1, 1).to(input.dtype).contiguous()


def install() -> None:
    wrap(torch.nn.SyncBatchNorm, "forward")(forward)
    wrap(DistributedDataParallel, "_passing_sync_batchnorm_handle")(lambda *_: None)
