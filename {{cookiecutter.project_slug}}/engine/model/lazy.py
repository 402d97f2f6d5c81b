"""Lazy layers: give them their shapes before the optimizer and DDP see them, and load weights into them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from engine.base.errors import UserError
from engine.base.seeds import reseed
from engine.base.walk import to_device
from engine.launch.devices import autocast
from engine.launch.world import World
from engine.model.buffers import has_running_statistics
from engine.model.modes import leaving_no_trace, own_tensors
from engine.settings.values import Settings


def named_tensors(model: nn.Module) -> dict[str, Any]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


def lazy_names(model: nn.Module) -> list[str]:
    return [name for name, tensor in named_tensors(model).items() if is_lazy(tensor)]


def call_lazy_layers(
    model: nn.Module,
    call: Callable[[str, Any], Any],
    batches: Iterable[tuple[str, Any]],
    config: Settings,
    world: World,
) -> None:
    """Call the model on batches, each with its split, until nothing is lazy or they run out."""
    if not lazy_names(model):
        return

    def seed_layer(name: str, *_: Any) -> None:  # its weights depend on its name, not on the batch that reached it
        reseed(config.seed, "layer", name, device=world.device)

    with leaving_no_trace(model), ExitStack() as hooks, DrawingOnTheCpu():
        for name, module in model.named_modules():
            if lazy_names(module):
                hooks.enter_context(module.register_forward_pre_hook(partial(seed_layer, name), prepend=True))
        for split, batch in batches:
            world.watchdog.beat("warming up lazy layers")
            model.train(split == "train")
            for module in filter(has_running_statistics, model.modules()):
                module.training = False
            with autocast(config.precision, world.device):
                call(split, to_device(batch, world.device))
            if not lazy_names(model):
                break
    world.watchdog.rest()


class DrawingOnTheCpu(TorchFunctionMode):
    """So that a lazy layer's first weights are the same on every kind of device, as an ordinary layer's are."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = kwargs.get("tensor", args[0] if args else None)  # torch.nn.init passes it by name
        is_fill = getattr(function, "__name__", "").endswith(("uniform_", "normal_"))
        if not is_fill or not isinstance(target, Tensor) or target.is_cpu:
            return function(*args, **kwargs)
        on_cpu = torch.empty(target.shape, dtype=target.dtype)
        function(on_cpu, *args[1:], **{name: value for name, value in kwargs.items() if name != "tensor"})
        target.data.copy_(on_cpu)
        return target


def settle_lazy_layers(model: nn.Module, stored: dict[str, Any] | None) -> list[str]:
    """Leave nothing lazy: take shapes from the checkpoint that is to be loaded, and freeze and return the rest."""
    weights = (
        {name: value for name, value in stored["model"].items() if name not in stored["unreached"]} if stored else {}
    )
    for module in model.modules():
        may_initialise = hasattr(module, "initialize_parameters") or any(map(is_lazy, own_tensors(module)))
        if weights and may_initialise and lazy_names(module):
            guard_first_call(module)
    for name, tensor in named_tensors(model).items():
        if is_lazy(tensor) and name in weights:
            tensor.materialize(weights[name].shape)
            owner = model.get_submodule(name.rpartition(".")[0])
            if getattr(owner, "num_features", None) == 0:  # torch's lazy norm layers learn it only while they are lazy
                vars(owner)["num_features"] = len(weights[name])
    unreached = lazy_names(model)
    freeze_unreached(model, unreached)
    return unreached


def guard_first_call(module: nn.Module) -> None:
    """A lazy layer may draw new weights at its first call, over the loaded ones. Then undo that, and call it again."""
    before: list[Tensor] = []

    def remember(called: nn.Module, *_: Any) -> None:
        before[:] = [parameter.detach().clone() for parameter in called.parameters()]

    def undo(called: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if called is module:  # and not a copy of it
            for hook in hooks:
                hook.remove()
        pairs = list(zip(called.parameters(), before, strict=True))
        if all(parameter.equal(value) for parameter, value in pairs):
            return output
        for parameter, value in pairs:
            parameter.data.copy_(value)
        return called.forward(*args, **kwargs)

    hooks = [
        module.register_forward_pre_hook(remember, prepend=True),
        module.register_forward_hook(undo, with_kwargs=True),
    ]


@torch.no_grad()
def freeze_unreached(model: nn.Module, names: list[str]) -> None:
    """Zero and freeze the layers that own these lazy tensors: DDP and checkpoints refuse lazy ones, frozen or not."""

    def refuse(name: str, *_: Any) -> None:
        raise UserError(
            f"The lazy layer '{name}' was called, but no warm-up batch reached it, so it has no weights. "
            "Give it its input size in place of -1, or call it on every batch."
        )

    for name in dict.fromkeys(name.rpartition(".")[0] for name in names):
        module = model.get_submodule(name)
        for tensor in own_tensors(module):
            if is_lazy(tensor):
                tensor.materialize((getattr(module, "out_channels", 1), 1))
            tensor.requires_grad_(False).zero_()  # a lazy layer's bias is raw memory
        module.register_forward_pre_hook(partial(refuse, name), prepend=True)
