"""The tally of one pass over a global batch: it counts the items of all ranks, and makes the gradient their mean's."""

from __future__ import annotations

import math
from contextlib import ExitStack
from itertools import compress
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import get_total_norm

from engine.base.errors import UserError, listed
from engine.base.private import multiply_all
from engine.base.seeds import reseed
from engine.batches.sampler import MicroBatch
from engine.gradients.batch_loss import WholeBatch
from engine.gradients.buckets import accumulate_in_buckets
from engine.gradients.exact import ExactSums
from engine.gradients.objective import Wrapped, objective_in, with_dense_gradients
from engine.gradients.stepwise import StepwiseBuffers
from engine.run.progress import StepResult
from engine.scoring.outputs import (
    Figure,
    Sums,
    add_sums,
    added_up,
    as_sums,
    batch_figures,
    logged_figures,
    loss_figure,
    non_finite_samples,
    read_sums,
)

LEAST_LOSS_SCALE = 2**-8  # under fp16, a step that is not finite is skipped until the scale has fallen this far
STOP, NEWS = "_stop", "_news"  # they travel with the figures: a wish to stop, and that a rank has a new name to tell


class Tally:
    """Making one clears the gradients."""

    def __init__(self, ddp: Wrapped, micro_batches: list[MicroBatch]) -> None:
        self.ddp, self.micro_batches = ddp, micro_batches
        self.objective = objective = objective_in(ddp)
        self.run, self.world = objective.run, objective.run.world
        self.figures: list[Figure] = []
        self.losses: list[tuple[MicroBatch, Any]] = []  # to name the samples, should one not be finite
        self.whole: WholeBatch | None = None
        self.buffers = StepwiseBuffers(objective, micro_batches)
        self.exact = ExactSums(objective.trained, self.world) if self.run.config.deterministic else None
        self.hooks = ExitStack()
        if len(micro_batches) > 1 and isinstance(ddp, DistributedDataParallel):
            self.hooks = accumulate_in_buckets(ddp, objective)
        self.clear_gradients()
        if ddp is not objective and self.world.device.type != "cpu":
            objective.spare.backward()  # DDP waits for the device if a parameter has no gradient

    def clear_gradients(self) -> None:
        for parameter in (*self.objective.weights.values(), self.objective.spare):
            parameter.grad = None

    @property
    def expected_items(self) -> float:
        """About how many items each rank has, of those over which DDP averages."""
        ranks = 1 if self.ddp is self.objective else self.world.size
        return (self.run.progress.items_per_sample or 1) * self.micro_batches[0].global_size / ranks

    def loss_of(self, micro: MicroBatch) -> Tensor:
        """The objective's forward pass. With the rank's last micro-batch, the counts set out."""
        if self.exact:
            self.exact.take_gradients()
        if micro.error:
            loss = torch.zeros((), device=self.world.device)
        else:
            loss = self.share_of_batch_loss(micro) if self.objective.batch_loss else self.sum_of_item_losses(micro)
        if micro.is_last:
            self.send_figures()
        return loss * 0 if micro.is_repeat else loss

    def outputs_of(self, micro: MicroBatch, batch: Any) -> dict[str, Any]:
        self.buffers.before_forward()
        outputs = self.objective.outputs(micro, batch)
        self.buffers.after_forward(micro)
        return outputs

    def sum_of_item_losses(self, micro: MicroBatch) -> Tensor:
        outputs = self.outputs_of(micro, micro.batch)
        loss = loss_figure(outputs)
        assert isinstance(loss.total, Tensor)
        if not self.run.progress.items_per_sample:
            self.run.progress.items_per_sample = self.world.share(float(loss.items) / micro.size or 1.0)
        if not micro.is_repeat:
            self.figures += [loss._replace(total=loss.total.detach()), *logged_figures(outputs, micro.size)]
            self.losses.append((micro, outputs["loss"].detach()))
        return loss.total

    def share_of_batch_loss(self, micro: MicroBatch) -> Tensor:
        if self.whole is None:
            self.whole = WholeBatch(self.objective, self.micro_batches, self.outputs_of)
            self.figures += batch_figures(self.whole.terms, micro.global_size) if self.world.rank == 0 else []
        outputs, share = self.whole.share_of(micro)
        if not micro.is_repeat:
            self.figures += logged_figures(outputs, micro.size)
            self.losses.append((micro, self.whole.terms["loss"].detach()))
        return share

    def send_figures(self) -> None:
        """One small all-reduce, which travels while the backward pass runs."""
        names = self.objective.names
        self.news = [figure for figure in self.figures if figure.name not in names]
        known = [figure for figure in self.figures if figure.name in names]
        wishes = [Figure(STOP, self.world.watchdog.stop, 0), Figure(NEWS, len(self.news), 0)]
        self.names = [*names, STOP, NEWS]
        self.packet = added_up(known + wishes, self.names, self.world.device)
        self.sending = dist.all_reduce(self.packet, async_op=True) if self.world.size > 1 else None

    def finish(self, scaler: torch.amp.GradScaler) -> StepResult:
        """A collective, and the one place where a step waits for the device. An unusable batch leaves no gradient."""
        run, world = self.run, self.world
        self.hooks.close()
        if self.exact:
            self.exact.all_reduce()
        self.buffers.after_pass()
        run.read_ahead()
        world.watchdog.beat(f"finishing step {run.step + 1}")
        if self.sending:
            self.sending.wait()
        norm, has_gradient = self.correct_gradients(scaler)
        *numbers, grad_norm = torch.cat([self.packet, norm.to(self.packet)[None]]).tolist()
        sums = as_sums(self.names, numbers)
        run.stop_requested |= sums.pop(STOP)[0] > 0
        if sums.pop(NEWS)[0]:
            self.share_news(sums)
        result = self.verdict(sums, grad_norm, scaler)
        if result.is_usable and not has_gradient:
            raise UserError("The loss depends on no parameter. Look in step for .detach(), .item() or no_grad.")
        if not result.is_usable:
            self.clear_gradients()
        run.saver.leave_safe_point()
        run.passes += 1
        reseed(run.config.seed, "recipe", run.step, run.passes, device=world.device)
        world.watchdog.rest()
        return result

    def correct_gradients(self, scaler: torch.amp.GradScaler) -> tuple[Tensor, bool]:
        """From the expected number of items to the true one. Return the norm, and whether there is any gradient."""
        objective = self.objective
        if thawed := [name for name, parameter in objective.frozen.items() if parameter.grad is not None]:
            raise UserError(f"{listed(thawed)} thawed inside step, where DDP cannot follow. Thaw it in before_step.")
        holders = with_dense_gradients(self.ddp)
        gradients = [holder.grad for holder in holders if holder.grad is not None]
        if scaler.is_enabled():
            objective.spare.grad = torch.zeros_like(objective.spare)  # the scaler needs at least one
            as_optimizer: Any = SimpleNamespace(param_groups=[{"params": [*holders, objective.spare]}])
            scaler.unscale_(as_optimizer)
            scaler.update()
        expected = (self.run.progress.items_per_sample or 1) * self.micro_batches[0].global_size
        factor = expected / self.packet[1]
        if not factor.is_cpu:
            multiply_all(gradients, factor.float())
        elif not math.isclose(factor.item(), 1):
            multiply_all(gradients, factor)
        for embedding in objective.sparse:
            if (
                embedding.weight.grad is not None
                and embedding.weight.grad.is_sparse
                and not len(embedding.weight.grad.values())
            ):
                embedding.weight.grad = None  # no rank used it
        return get_total_norm(gradients), bool(gradients)

    def share_news(self, sums: Sums) -> None:
        for more in self.world.all_gather(read_sums(self.news, self.world.device)):
            add_sums(sums, more)
        self.objective.names = list(sums)

    def verdict(self, sums: Sums, grad_norm: float, scaler: torch.amp.GradScaler) -> StepResult:
        total, items = sums["loss"]
        sums = {name: pair for name, pair in sums.items() if pair[1] or name == "loss"}
        is_finite = math.isfinite(total + items) and (math.isfinite(grad_norm) or not items)
        error = self.micro_batches[0].error
        is_overflow = not is_finite and scaler.is_enabled() and scaler.get_scale() >= LEAST_LOSS_SCALE
        is_bad = bool(error) or not (is_finite or is_overflow)
        if is_bad:
            self.skip_or_refuse(
                error.splitlines()[-1] if error else self.what_is_not_finite(math.isfinite(total + items))
            )
        if is_bad or not math.isfinite(total + items):
            self.run.state.small_buffers.restore(self.run.step_start.buffers)
            sums = {}
        if scaler.is_enabled() or self.run.config.skip_bad_steps:
            sums["skipped"] = [is_bad or is_overflow, 1]
        is_usable = is_finite and not is_bad and items > 0
        if is_usable:
            sums["grad_norm"] = [grad_norm, 1]
        loss = total / items if items else math.nan
        return StepResult(loss, grad_norm, self.micro_batches[0].global_size, is_usable, sums)

    def skip_or_refuse(self, cause: str) -> None:
        run = self.run
        if not run.may_skip_bad_step() and not self.micro_batches[0].error:
            raise UserError(
                f"{cause} No checkpoint has seen it. Look for bad samples, log(0) or sqrt(0). "
                f"To go on, pass {run.skipping_flag()}, or a lower --lr with --accept-changes."
            )
        run.progress.bad_steps += 1
        self.world.say(f"Skipping step {run.step + 1}. {cause}")

    def what_is_not_finite(self, loss_is_finite: bool) -> str:
        """A collective."""
        step = self.run.step + 1
        is_broken = [loss_is_finite or not loss.isfinite().all() for _, loss in self.losses]
        own = [non_finite_samples(loss, micro.samples) for micro, loss in compress(self.losses, is_broken)]
        shares = self.world.all_gather(own)
        samples = sorted(sample for share in shares for part in share for sample in part)
        where = f"in step {step}, for train sample {listed(samples, most=64)}." if samples else f"in step {step}."
        if loss_is_finite:
            return f"The gradient is not finite {where}"
        return f"The loss on rank {listed(compress(range(self.world.size), shares))} is not finite {where}"
