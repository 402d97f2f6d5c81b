"""For a task's after_step: a queue, a centre or a codebook learns from the whole batch, alike on every rank."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ddp_extras.gathering import JoinedOutputs, as_one_process, gather_in_order, map_tensors


class AfterStep:
    """Keeps what step returns in training, until the optimizer has stepped."""

    def __init__(self, function: Callable[..., None], objective: Any, seed_everything: Callable[..., None]) -> None:
        self.function, self.objective, self.seed_everything = function, objective, seed_everything
        self.kept: dict[int, Any] = {}  # this rank's samples and outputs, by the micro-batch's number
        objective.outputs = partial(self.keep, objective.outputs)

    def keep(self, outputs_of: Callable[..., Any], micro: Any, context: Any) -> Any:
        outputs = outputs_of(micro, context)
        is_replay = micro.number in self.kept  # batch_loss may run a micro-batch twice
        if context.split == "train" and not micro.is_repeat and not is_replay:
            self.kept[micro.number] = [*map(int, micro.samples)], map_tensors(torch.Tensor.detach, outputs)
        return outputs

    @torch.no_grad()
    def __call__(self, model: torch.nn.Module, context: Any, has_stepped: bool) -> None:
        """Every rank must call this, after every step."""
        kept, self.kept = self.kept, {}
        if not has_stepped:
            return
        parts = gather_in_order(kept, self.objective.device).values()
        samples = [sample for own_samples, _ in parts for sample in own_samples]
        joined = JoinedOutputs([outputs for _, outputs in parts])
        self.seed_everything(self.objective.seed, "after step", context.step)  # all ranks must draw the same numbers
        with as_one_process():
            self.function(model, joined, replace(context, samples=samples))
