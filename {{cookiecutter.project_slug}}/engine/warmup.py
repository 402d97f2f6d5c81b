"""Warm-up: give lazy layers their shapes before the optimizer and DDP see them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from engine.batches import to_device
from engine.data import Split
from engine.devices import autocast
from engine.errors import UserError
from engine.schema import collate_graphs
from engine.seeds import reseed
from engine.settings import Config
from engine.world import World

WARM_UP_SAMPLES = 2048  # of each split, at most, in search of one that reaches a layer which is still lazy


def named_tensors(model: nn.Module) -> dict[str, Any]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


def lazy_names(model: nn.Module) -> list[str]:
    return [name for name, tensor in named_tensors(model).items() if is_lazy(tensor)]


def warm_up_batches(splits: dict[str, Split], size: int) -> Iterator[tuple[Any, bool]]:
    """Batches, each with its mode. In the first, every type has a member, since some layers fail on an empty one."""
    modes = {name: (True, False) if len(splits) == 1 else (name == "train",) for name in splits}
    for name, split in splits.items():
        alike = [other for other in splits.values() if other.schema == split.schema]  # in their attributes
        if graphs := [other.dataset[index] for other in alike for index in other.cover]:
            yield from ((collate_graphs([*graphs, graphs[0]], split.schema), mode) for mode in modes[name])
    for name, split in splits.items():
        count = min(len(split.dataset), WARM_UP_SAMPLES)
        for part in (torch.arange(count) * len(split.dataset) // count).tensor_split(math.ceil(count / size)):
            yield from ((split.fetch(part.tolist()), mode) for mode in modes[name])


@torch.no_grad()
def warm_up(model: nn.Module, step: Callable[..., Any], splits: dict[str, Split], config: Config, world: World) -> None:
    if not lazy_names(model):
        return
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if not is_lazy(buffer)}
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if lazy_names(module):  # a layer's first weights then depend on its name, not on the batch that reached it
                seed_layer = partial(lambda name, *_: reseed(config.seed, "layer", name, device=world.device), name)
                hooks.enter_context(module.register_forward_pre_hook(seed_layer, prepend=True))
        reseed(config.seed, "warm-up")
        for batch, training in warm_up_batches(splits, config.micro_batch_size or config.batch_size):
            world.watchdog.beat("warming up lazy layers")
            model.train(training)
            for module in model.modules():
                module.training &= not hasattr(module, "track_running_stats")  # BatchNorm and its kin
            with autocast(config.precision, world.device):
                step(model, to_device(batch, world.device))
            if not lazy_names(model):
                break
    for name, before in buffers.items():
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, before)


def freeze_unreached(model: nn.Module, names: list[str]) -> None:
    """Zero and freeze the layers that own these lazy tensors: DDP and checkpoints refuse lazy ones, frozen or not."""

    def refuse(name: str, *_: Any) -> None:
        raise UserError(
            f"The lazy layer '{name}' was called, but no warm-up batch reached it, so it has no weights. "
            "Give it its input size in place of -1, or call it on every batch."
        )

    for name in dict.fromkeys(name.rpartition(".")[0] for name in names):
        module = model.get_submodule(name)
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        for tensor in own:
            if is_lazy(tensor):
                tensor.materialize((getattr(module, "out_channels", 1), 1))  # type: ignore[attr-defined]
            tensor.requires_grad_(False).zero_()  # a lazy layer's bias is raw memory
        module.register_forward_pre_hook(partial(refuse, name), prepend=True)


def load_weights(model: nn.Module, checkpoint: dict[str, Any]) -> None:
    freeze_unreached(model, [name for name in lazy_names(model) if name in checkpoint["unreached"]])
    for name, tensor in named_tensors(model).items():
        if is_lazy(tensor) and name in checkpoint["model"]:
            tensor.materialize(checkpoint["model"][name].shape)
    try:
        model.load_state_dict(checkpoint["model"])
    except RuntimeError as error:
        raise UserError(
            f"The checkpoint does not fit the model. Use the options it was trained with.\n{error}"
        ) from None
