"""Buffers during a step. A whole batch would update them once, so each micro-batch starts from the step's values."""

from __future__ import annotations

from itertools import compress

from torch import Tensor

from engine.base.errors import UserError, listed
from engine.batches.sampler import MicroBatch
from engine.gradients.objective import Objective
from engine.model.buffers import has_running_statistics
from engine.model.weights import checksums, differing_rows
from engine.run.guards import local_buffers_error


class StepwiseBuffers:
    def __init__(self, objective: Objective, micro_batches: list[MicroBatch]) -> None:
        self.buffers, self.local, self.world = objective.stepwise, objective.local, objective.run.world
        config, step = objective.run.config, micro_batches[0].step
        self.is_exact = config.deterministic
        self.rewinds = len(micro_batches) > 1 and (self.is_exact or not config.allow_local)
        self.compares = self.rewinds and not config.allow_local and (step.bit_count() <= 1 or step % 64 == 0)
        self.at_start = self.buffers.snapshot() if self.rewinds else {}
        self.after_first: dict[str, Tensor] | None = None
        self.weights: dict[str, Tensor] = dict(objective.weights) if self.compares and step.bit_count() <= 1 else {}
        self.weights_at_start = checksums(self.weights) if self.weights else None

    def before_forward(self) -> None:
        if self.after_first:
            self.buffers.restore(self.at_start)

    def after_forward(self, micro: MicroBatch) -> None:
        if self.rewinds and self.after_first is None:
            self.after_first = self.buffers.snapshot()
        elif self.compares and self.after_first:
            self.refuse_differences(self.after_first)

    def refuse_differences(self, first: dict[str, Tensor]) -> None:
        now = self.buffers.current()
        names = [name for name, (module, _) in self.buffers.places.items() if not has_running_statistics(module)]
        if differing := [name for name in names if not are_near(first[name], now[name])]:
            raise local_buffers_error(differing)

    def refuse_changed_weights(self, before: Tensor) -> None:
        if changed := list(compress(self.weights, differing_rows(before, checksums(self.weights)))):
            raise UserError(
                f"The forward pass changes {listed(changed)}, once for each micro-batch, so the result depends on "
                "their number. Do that in before_step(model, context)."
            )

    def after_pass(self) -> None:
        """A collective. Where micro-batches may leave other values, those of the first are kept."""
        if self.weights_at_start is not None:
            self.refuse_changed_weights(self.weights_at_start)
        if self.is_exact and self.after_first:
            self.buffers.restore(self.after_first)
        (self.buffers if self.is_exact else self.local).share(self.world)


def are_near(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.allclose(other, rtol=1e-4, atol=1e-6, equal_nan=True)
