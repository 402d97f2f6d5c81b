"""Records the collectives that DistributedDataParallel makes in C++, and the parameters that it waits for in vain."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ddp_smoke.observer.events import record, user_lines
from ddp_smoke.observer.inside import collectives
from ddp_smoke.observer.inside.collectives import announce
from ddp_smoke.observer.inside.patching import wrap


@dataclass
class Reduction:
    """Follows the reducer of one DDP wrapper."""

    ddp: Any  # a weak proxy
    made_at: str
    accumulators: dict[str, Any] = field(default_factory=dict)  # the autograd node of each parameter
    is_training: bool = True  # in the latest forward pass
    is_expected: bool = False  # a forward pass has prepared it
    ready: set[str] = field(default_factory=set)
    started_at: str = ""
    completed: int = 0
    has_rebuilt_buckets: bool = False

    def announce(self, name: str, agreed: str) -> None:
        ddp = self.ddp
        is_training = name == "gradients" or self.is_training
        fields = {"made_at": self.made_at, "is_training": is_training, "is_under_join": ddp._join_config.enable}
        announce(name, ddp.process_group, agreed, **fields)

    def announce_buffers(self) -> None:
        self.announce("buffers", f"{sum(buffer.numel() for buffer in self.ddp.modules_buffers)} elements")

    def announce_gradients(self) -> None:
        self.announce("gradients", f"{len(self.accumulators)} parameters")

    def on_gradient(self, name: str, _: Any) -> None:
        if not self.is_expected:
            return
        if not self.ready:
            self.started_at = next(iter(user_lines()), "")
            self.announce_gradients()
        self.ready.add(name)
        allows_unused = self.ddp.find_unused_parameters or self.ddp.static_graph
        if allows_unused or len(self.ready) == len(self.accumulators):
            self.is_expected, self.ready = False, set()
            self.completed += 1

    def report_unused(self) -> None:
        if self.ready:
            names = [name for name in self.accumulators if name not in self.ready]
            record("unused", at=self.started_at, names=names, made_at=self.made_at)

    def before_forward_with_gradients(self) -> None:
        self.report_unused()
        ddp = self.ddp
        is_plain = not (ddp.find_unused_parameters or ddp.static_graph or ddp._join_config.enable)
        if self.completed and is_plain and not self.has_rebuilt_buckets:
            self.announce("buckets", "")
        self.has_rebuilt_buckets = bool(self.completed)


reductions: weakref.WeakKeyDictionary[Any, Reduction] = weakref.WeakKeyDictionary()
running_backwards: list[None] = []


def follow(ddp: Any) -> None:
    import torch

    reduction = reductions[ddp] = Reduction(weakref.proxy(ddp), next(iter(user_lines()), ""))
    for name, parameter in ddp.module.named_parameters():
        if parameter.requires_grad and name not in ddp.parameters_to_ignore:
            with torch.enable_grad():
                node = reduction.accumulators[name] = parameter.view_as(parameter).grad_fn.next_functions[0][0]
            hook = node.register_prehook(functools.partial(reduction.on_gradient, name))
            weakref.finalize(ddp, hook.remove)


def report_unused(*_: Any) -> None:
    """Not at the end of backward(), since a second call can reach the other parameters."""
    if not running_backwards:
        for reduction in list(reductions.values()):
            reduction.report_unused()


def run_backward(backward: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    record_training()
    running_backwards.append(None)
    try:
        backward(*arguments, **keywords)
    finally:
        running_backwards.pop()


@functools.cache
def record_training() -> None:
    record("training")


def run_forward(forward: Callable[..., Any], ddp: Any, /, *arguments: Any, **keywords: Any) -> Any:
    import torch

    reduction = reductions.get(ddp)
    if reduction is None:  # a copy
        return forward(ddp, *arguments, **keywords)
    reduction.is_training = ddp.training and torch.is_grad_enabled()
    if torch.is_grad_enabled():
        reduction.before_forward_with_gradients()
    output = forward(ddp, *arguments, **keywords)
    if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
        reduction.is_expected = True
    return output


def install() -> None:
    import torch
    from torch.nn.parallel import DistributedDataParallel, distributed
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    if not torch.distributed.is_available():
        return
    collectives.before_each.append(report_unused)
    register_optimizer_step_pre_hook(report_unused)
    wrap(torch.autograd, "backward")(run_backward)
    wrap(DistributedDataParallel, "forward")(run_forward)

    @wrap(distributed, "_verify_param_shape_across_processes")
    def _(verify: Callable[..., None], group: Any, parameters: list[Any], *rest: Any) -> None:
        size = sum(parameter.numel() for parameter in parameters)
        announce("DistributedDataParallel", group, f"{len(parameters)} parameters with {size} elements")
        verify(group, parameters, *rest)

    @wrap(DistributedDataParallel, "__init__")
    def _(construct: Callable[..., None], ddp: Any, *arguments: Any, **keywords: Any) -> None:
        construct(ddp, *arguments, **keywords)
        if hasattr(ddp, "reducer"):
            follow(ddp)

    @wrap(DistributedDataParallel, "_sync_module_buffers")
    def _(broadcast: Callable[..., None], ddp: Any, *arguments: Any) -> None:
        if ddp in reductions:
            reductions[ddp].announce_buffers()
        broadcast(ddp, *arguments)

    @wrap(DistributedDataParallel, "_match_all_reduce_for_bwd_pass")  # what a rank does under join(), with no data left
    def _(stand_in: Callable[[Any], None], ddp: Any) -> None:
        if ddp in reductions:
            reductions[ddp].announce_gradients()
        stand_in(ddp)
