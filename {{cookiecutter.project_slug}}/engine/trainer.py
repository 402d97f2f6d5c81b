"""Gradients: the sum of all ranks' item losses over the global item count, with one all-reduce a bucket and no more."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engine.batches import MicroBatch, to_device
from engine.devices import autocast
from engine.errors import UserError
from engine.progress import Plan, Progress, Sums, add_sums
from engine.seeds import reseed
from engine.settings import Config
from engine.task import Task
from engine.world import World

Totals = list[tuple[str, Tensor, Tensor | int]]  # name, sum and count, still on the device


def totals_of(outputs: Any) -> Totals:
    """Check a step's outputs, and sum them. The loss comes first."""
    if not isinstance(outputs, dict) or "loss" not in outputs:
        raise UserError('step must return a dict of tensors with a "loss", as in {"loss": losses, "accuracy": hits}.')
    if other := next((name for name, value in outputs.items() if not isinstance(value, Tensor)), None):
        raise UserError(f"step's '{other}' is a {type(outputs[other]).__name__}. Return a tensor, one element an item.")
    loss, weight = outputs["loss"], outputs.get("weight")
    if loss.dim() == 0:
        raise UserError(
            "step returned a scalar loss. A mean per rank weighs items wrongly, so return one loss per item: "
            'pass reduction="none" to the loss function.'
        )
    if weight is not None and weight.shape != loss.shape:
        raise UserError(f"step's \"weight\" has shape {list(weight.shape)}; give it the loss's, {list(loss.shape)}.")
    count = loss.numel() if weight is None else weight.detach().sum(dtype=torch.float32)
    totals: Totals = [("loss", loss.sum(dtype=torch.promote_types(loss.dtype, torch.float32)), count)]
    for name, value in outputs.items():
        if name not in ("loss", "weight") and not name.startswith("_"):
            totals.append((name, to_device(value.detach().sum(dtype=torch.float32), loss.device), value.numel()))
    return totals


def read_back(totals: Totals, prefix: str, *more: Tensor) -> tuple[dict[str, list[float]], list[float]]:
    """Bring the totals and `more` to the host in one transfer, since each transfer waits for the device."""
    scalars = [value.detach() for entry in totals for value in entry if isinstance(value, Tensor)]
    numbers = iter(torch.cat([torch.stack(scalars), *more]).tolist() if scalars else [])
    sums: dict[str, list[float]] = {}
    for name, _, count in totals:
        add_sums(sums, {f"{prefix}/{name}": [next(numbers), next(numbers) if isinstance(count, Tensor) else count]})
    return sums, list(numbers)


class StepModule(nn.Module):
    """What DDP wraps. It must see every forward pass, so the task's step runs inside it, on the plain model."""

    def __init__(self, model: nn.Module, step: Callable[..., Any], device: torch.device) -> None:
        super().__init__()
        self.model, self.step, self.device = model, step, device

    def forward(self, micro: MicroBatch) -> Any:
        return self.step(self.model, micro.data) if micro.size else {"loss": torch.zeros(0, device=self.device)}


class Anchor(torch.autograd.Function):
    """Ties every parameter to the loss, with no gradient, so that DDP never waits for one that a rank did not use."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return gradients + (None,) * (len(ctx.needs_input_grad) - 1)


def sum_bucket(tally: Any, bucket: Any) -> Any:
    """DDP's all-reduce. The last bucket also carries the step's counters, and which parameters each rank used."""
    gradients = bucket.buffer()
    carried = gradients if bucket.is_last() and len(gradients) < 2**23 else gradients[:0]  # carrying takes a copy
    if len(carried) == 0:
        tally.pending.append(dist.all_reduce(gradients, async_op=True))
    if bucket.is_last():
        used = torch.tensor([parameter.grad is not None for parameter in tally.parameters], dtype=torch.float32)
        dist.all_reduce(packet := torch.cat([carried, tally.values, to_device(used, gradients.device)]))
        carried.copy_(packet[: len(carried)])
        tally.values = packet[len(carried) :]
        while tally.pending:
            tally.pending.pop().wait()
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(gradients)  # DDP reads no bucket before the last is done
    return done


def build_optimizer(model: nn.Module, task: Task, config: Config, options: Any) -> torch.optim.Optimizer:
    if task.build_optimizer:
        optimizer = task.build_optimizer(model, SimpleNamespace(**vars(config), **vars(options)))
        if not hasattr(optimizer, "param_groups"):
            raise UserError("build_optimizer must return one optimizer, and no scheduler: --schedule sets the rate.")
        return optimizer
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if config.optimizer == "sgd":  # not fused, which fails when a parameter's first gradient comes late
        return torch.optim.SGD(parameters, config.lr, config.momentum, weight_decay=config.weight_decay)
    fused = all((p.is_cpu or p.is_cuda) and p.is_floating_point() and p.is_contiguous() for p in parameters)
    adam = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
    return adam(parameters, config.lr, weight_decay=config.weight_decay, fused=fused or None)


def check_model(model: nn.Module, config: Config, world: World) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("The model has no parameter to train. Keep its layers in attributes or in nn.ModuleDict.")
    if any(isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse for module in model.modules()):
        raise UserError("Sparse gradients are not supported. Make the embeddings with sparse=False.")
    if world.size > 1 and any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        parts = math.ceil(config.batch_size / (config.micro_batch_size or 1))
        if world.device.type == "cpu" or parts % world.size or not config.drop_last:
            raise UserError(
                "Synchronised BatchNorm hangs unless all ranks run equally many micro-batches, on accelerators. Use "
                f"BatchNorm with --sync-batchnorm --drop-last, and a --batch-size that {world.size} ranks divide."
            )


class Trainer:
    def __init__(
        self, model: nn.Module, task: Task, options: Any, plan: Plan, progress: Progress, world: World
    ) -> None:
        self.config, self.plan, self.progress, self.world = plan.config, plan, progress, world
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        check_model(model, self.config, world)
        self.optimizer = build_optimizer(model, task, self.config, options)
        self.base_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.totals: Totals = []
        self.tally = SimpleNamespace(parameters=self.parameters, values=None, pending=[])
        self.stop = False  # the same on every rank
        step = torch.compile(task.step) if self.config.compile else task.step
        self.module: Any = StepModule(model, step, world.device)
        if world.uses_ddp:
            self.module = DistributedDataParallel(self.module, gradient_as_bucket_view=True)
            self.module.register_comm_hook(self.tally, lambda tally, bucket: sum_bucket(tally, bucket))
            # DDP must go before the group does, or it waits for gloo's threads while holding the lock that they need.
            world.cleanup.callback(delattr, self, "module")

    @property
    def scale(self) -> float:
        """What the summed loss is multiplied by. It is near a plain mean's, since a bare sum overflows fp16."""
        return (self.progress.loss_scale if self.config.precision == "fp16" else 1) / self.progress.unit

    def forward_backward(self, micro: MicroBatch) -> None:
        config, world = self.config, self.world
        last = micro.number + world.size >= micro.parts
        reseed(config.seed, "compute", micro.step, micro.number, device=world.device)
        with self.module.no_sync() if world.uses_ddp and not last else nullcontext():
            with autocast(config.precision, world.device):
                totals = totals_of(self.module(micro))
            self.totals += totals
            _, loss, count = totals[0]
            if not self.progress.unit:
                self.progress.unit = world.share((float(count) or micro.size) * micro.parts)
            if last:
                losses = [entry for entry in self.totals if entry[0] == "loss"]
                counters = [sum(t.detach() for _, t, _ in losses), sum(c for *_, c in losses), world.watchdog.stop]
                self.tally.values = torch.stack([as_scalar(value, world.device) for value in counters])
            Anchor.apply(loss * self.scale, *self.parameters).backward()

    def update(self) -> tuple[float, float]:
        """Finish the step from the summed gradients. Return its loss and learning rate."""
        config, progress = self.config, self.progress
        self.world.watchdog.beat(f"finishing step {progress.step + 1}")
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norms = torch._foreach_norm(gradients) if gradients else [self.tally.values[0] * 0]
        sums, (norm, loss, count, stop, *used) = read_back(
            self.totals, "train", torch.stack(norms).float().norm()[None], self.tally.values
        )
        self.totals, self.stop = [], stop > 0
        for parameter, users in zip(self.parameters, used, strict=False):
            if not users:
                parameter.grad = None  # as in one process, so that momentum and weight decay leave it alone
        if count and not (any(used) if used else gradients):
            raise UserError("The loss depends on no parameter. Look in step for .detach(), .item() or no_grad.")
        overflow = config.precision == "fp16" and not math.isfinite(norm) and progress.loss_scale > 2**-8
        if not math.isfinite(loss + count) or not (math.isfinite(norm) or overflow):
            self.refuse_non_finite(sum(sums["train/loss"]))

        factor = self.plan.rate_factor(progress.step, self.plan.total_steps)
        for group, rate in zip(self.optimizer.param_groups, self.base_rates, strict=True):
            group["lr"] = rate * factor
        shared: Sums = {}  # figures that all ranks have, and that must count once
        if count and not overflow:
            correction = 1 / (self.scale * count)
            norm *= correction
            shared["train/grad_norm"] = [norm, 1]
            if config.clip_norm:
                correction *= min(1, config.clip_norm / (norm + 1e-6))
            if abs(correction - 1) > 1e-12:
                torch._foreach_mul_(gradients, correction)
            self.optimizer.step()
        for parameter in self.parameters:
            parameter.grad = None
        if config.precision == "fp16":  # GradScaler's rule, without its second wait for the device
            progress.calm = 0 if overflow else (progress.calm + 1) % 2000
            progress.loss_scale *= 0.5 if overflow else 1 if progress.calm else 2
            shared["train/skipped"] = [overflow, 1]
        add_sums(progress.sums, sums if self.world.rank else sums | shared)
        progress.step += 1
        return loss / count if count else math.nan, self.base_rates[0] * factor

    def refuse_non_finite(self, own_loss: float) -> None:
        if math.isfinite(own_loss):
            self.world.barrier()  # if another rank's loss is to blame, let that rank say so
        what = "gradient" if math.isfinite(own_loss) else f"loss on rank {self.world.rank}"
        raise UserError(
            f"The {what} is not finite in step {self.progress.step + 1}. No checkpoint has seen it. "
            "Look for bad samples, log(0) or sqrt(0), or try a lower --lr."
        )

    def load_optimizer(self, state: dict[str, Any]) -> None:
        for saved, group in zip(state["param_groups"], self.optimizer.param_groups, strict=True):
            saved |= {name: group[name] for name in ("fused", "foreach") if name in group}  # they suit this device
        self.optimizer.load_state_dict(state)


def as_scalar(value: Any, device: torch.device) -> Tensor:
    return value.float() if isinstance(value, Tensor) else torch.full((), float(value), device=device)
