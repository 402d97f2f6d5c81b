"""BatchNorm over all ranks: torch's SyncBatchNorm, extended to the CPU, to idle ranks and to empty inputs."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from ddp_extras import UserError

END_OF_PASS = -1  # in place of a layer's number


@dataclass
class Peers:
    """What the layers of one model share."""

    names: list[str]
    group: Callable[[], Any]  # a weak reference: a group cannot be copied, and must not outlive the job
    is_repeat: bool = False  # this rank's micro-batch only keeps it in step with the others

    def count_rows(self, layer: int, rows: int) -> int:
        """Add up the ranks' rows. They must all be in the same layer, or their collectives would not match."""
        shares = [torch.tensor([layer, rows]) for _ in range(dist.get_world_size())]
        dist.all_gather(shares, shares[0].clone(), self.group())
        layers, counts = torch.stack(shares).T.tolist()
        if len(set(layers)) > 1:
            names = " and ".join(self.names[number] for number in sorted(set(layers) - {END_OF_PASS}))
            raise UserError(
                f"Only some ranks called {names}, but a synchronised BatchNorm needs them all. Call it in every "
                "forward pass, if only on no rows, and let its output reach the loss, or the backward pass would hang. "
                "Or use LayerNorm, or plain BatchNorm without --sync-batchnorm."
            )
        return int(sum(counts))


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, peers: Peers) -> Tensor:
        ctx.peers, total = peers, values.clone(memory_format=torch.contiguous_format)
        if dist.get_world_size() > 1:
            dist.all_reduce(total, group=peers.group())
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return SumOverRanks.apply(gradients[0], ctx.peers), None


class SharedBatchNorm(_BatchNorm):
    """In plain operations, for devices that torch's own does not support."""

    peers: Peers
    number: int

    @torch._disable_dynamo  # torch.compiler.disable would import the compiler now, which takes seconds
    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            mean, variance = self.running_mean, self.running_var
            return nn.functional.batch_norm(x, mean, variance, self.weight, self.bias, mean is None, 0, self.eps)
        own = x[:0] if self.peers.is_repeat else x
        return self.normalise(x, own, self.peers.count_rows(self.number, own.numel() // x.shape[1]))

    def normalise(self, x: Tensor, own: Tensor, count: int) -> Tensor:
        """With the statistics of every rank's `own`, which have `count` rows in all."""
        dtype, others = torch.promote_types(x.dtype, torch.float32), list(range(x.dim() - 1))
        rows = own.movedim(1, -1).to(dtype)  # channels last
        mean = SumOverRanks.apply(rows.sum(others), self.peers) / max(1, count)
        squares = SumOverRanks.apply((rows - mean).square().sum(others), self.peers)
        self.track(mean.detach(), squares.detach() / max(1, count - 1), count)
        normalised = (x.movedim(1, -1) - mean) * (squares / max(1, count) + self.eps).rsqrt()
        if self.affine:
            normalised = normalised * self.weight + (0 if self.bias is None else self.bias)
        return normalised.movedim(-1, 1).to(x.dtype)

    def track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        if self.track_running_stats:
            self.num_batches_tracked += 1
        if self.track_running_stats and count:
            momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.to(self.running_mean.dtype), momentum)
            self.running_var.lerp_(variance.to(self.running_var.dtype), momentum)


class FusedSharedBatchNorm(SharedBatchNorm, nn.SyncBatchNorm):
    """With torch's own kernels, which are faster and keep fewer activations."""

    process_group = property(lambda self: self.peers.group())

    def normalise(self, x: Tensor, own: Tensor, count: int) -> Tensor:
        if count < 2:  # torch's would divide by zero
            return super().normalise(x, own, count)
        normalised = nn.SyncBatchNorm.forward(self, own)
        # An idle rank can go on with any finite values, but its backward pass must reach the collective.
        return x.tanh() + normalised.sum().to(x.dtype) if self.peers.is_repeat else normalised


def share_batchnorm(model: nn.Module, step: Callable[..., Any], every_layer: bool) -> Callable[..., Any]:
    """Convert the SyncBatchNorm layers in place, and with `every_layer` the plain ones. Return the step to use."""
    plain = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    has_kernels = next(model.parameters()).device.type in ("cuda", "xpu")
    # A group of their own: in DDP's, an unused parameter changes the order of the backward pass's collectives.
    peers = Peers([], weakref.ref(dist.new_group(timeout=timedelta(days=7))))
    for name, module in model.named_modules():
        if type(module) is nn.SyncBatchNorm or (every_layer and type(module) in plain):
            module.__class__ = FusedSharedBatchNorm if has_kernels else SharedBatchNorm
            vars(module).update(peers=peers, number=len(peers.names))
            peers.names.append(name)
        elif every_layer and isinstance(module, _BatchNorm) and not isinstance(module, LazyModuleMixin):
            kind = type(module).__name__
            raise UserError(f"--sync-batchnorm cannot convert {name}, a {kind}. Use torch's own BatchNorm layers.")

    def shared_step(*arguments: Any, context: Any) -> Any:
        peers.is_repeat = context.is_repeat
        outputs = step(*arguments, context=context)
        peers.count_rows(END_OF_PASS, 0)
        return outputs

    return shared_step
