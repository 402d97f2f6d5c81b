"""For --ema-decay: a moving average of the weights, and of BatchNorm's statistics."""

from __future__ import annotations

from itertools import chain
from threading import Event
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from ddp_extras.buffers import STATISTICS, copies_of, saved_buffers, swap_buffers


def add_average(run: Any, decay: float) -> None:
    """The average follows each optimizer step, and is the "model" that is scored and saved."""
    average, validate_and_save, has_stepped = MovingAverage(run.model, decay), run.validate_and_save, Event()
    run.parts |= {"model": average.module, "unaveraged_model": run.model, "average": average}
    for optimizer in (part for part in run.parts.values() if isinstance(part, torch.optim.Optimizer)):
        optimizer.register_step_post_hook(lambda *_: has_stepped.set())

    def update_first(score: Any) -> None:  # not in the optimizer's hook, which comes before the task's after_step
        if has_stepped.is_set():
            average.update_parameters(run.model)
        has_stepped.clear()
        validate_and_save(score)

    run.validate_and_save = update_first


class MovingAverage(AveragedModel):
    """Torch's own would round small updates away in half precision, and fail on a cache that grows."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        for layer in model.modules():  # the older weight_norm and its kin derive a weight that cannot be copied
            derived = [name for name in vars(layer) if hasattr(layer, f"{name}_v") or hasattr(layer, f"{name}_orig")]
            vars(layer).update({name: x.detach() for name in derived if torch.is_tensor(x := vars(layer)[name])})
        super().__init__(model)
        self.decay = decay
        self.in_float32: dict[str, Tensor] = {}  # the averages of half-precision tensors

    @torch.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        buffers, averages, latest = saved_buffers(model), averaged_tensors(self.module), averaged_tensors(model)
        swap_buffers(self.module, copies_of({name: buffer for name, buffer in buffers.items() if name not in latest}))
        halves = {name: x for name, x in averages.items() if x.dtype in (torch.float16, torch.bfloat16)}
        self.in_float32 = {name: self.in_float32.get(name, x).to(x.device, torch.float32) for name, x in halves.items()}
        precise = averages | self.in_float32
        targets = [latest[name].to(x.dtype) for name, x in precise.items()]
        torch._foreach_lerp_(list(precise.values()), targets, 1 - self.decay if self.n_averaged else 1.0)
        for name, average in halves.items():
            average.copy_(precise[name])
        self.n_averaged += 1

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        """Without the weights: save `module` itself, as the plain model."""
        return {"n_averaged": self.n_averaged, "in_float32": self.in_float32}

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        self.n_averaged.fill_(state_dict["n_averaged"])
        self.in_float32 = state_dict.get("in_float32", {})


def averaged_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Other buffers, such as counters and queues, follow the model's."""
    statistics = [(name, x) for name, x in model.named_buffers() if name.endswith(STATISTICS)]
    return {
        name: x for name, x in chain(model.named_parameters(), statistics) if x.is_floating_point() or x.is_complex()
    }
