"""Training and evaluation modes, and forward passes that leave no trace."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from engine.base.private import buffer_table
from engine.model.buffers import has_running_statistics

COPIED_WEIGHTS = 2**30  # bytes. A larger model's weights are not copied for a trial.


def is_frozen(module: nn.Module) -> bool:
    has_tensors = next(chain(module.parameters(), module.buffers()), None) is not None
    return has_tensors and not any(parameter.requires_grad for parameter in module.parameters())


def parts_meant_for_evaluation(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Those that came in evaluation mode on purpose. A part that trains did not: pretrained models all come so."""
    found = {}
    for name, child in module.named_children():
        only_normalises_or_drops = has_running_statistics(child) or "Dropout" in type(child).__name__
        is_singled_out = module.training and only_normalises_or_drops
        if not child.training and (is_frozen(child) or is_singled_out):
            found[prefix + name] = child
        else:
            found |= parts_meant_for_evaluation(child, f"{prefix}{name}.")
    return found


def enter_training_mode(model: nn.Module) -> dict[str, nn.Module]:
    """Return the parts that stay in evaluation mode."""
    kept = parts_meant_for_evaluation(model)
    model.train()
    for part in kept.values():
        part.eval()
    return kept


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    yield
    model.train(modes[0][1])  # some modules do work of their own in train()
    for module, training in modes:
        module.training = training


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Undo what forward passes do to a model's caches, counters, buffers and weights. Lazy layers keep their shapes."""
    ready = [module for module in model.modules() if not any(map(is_lazy, own_tensors(module)))]
    standard = vars(nn.Module())
    attributes = [{name: value for name, value in vars(module).items() if name not in standard} for module in ready]
    containers = [value for held in attributes for value in held.values() if type(value) in (list, dict, set)]
    containers += [buffer_table(module) for module in ready]
    contents = [copy.copy(container) for container in containers]
    weights = [parameter for module in ready for parameter in module.parameters(recurse=False)]
    tensors: list[Any] = [buffer for module in ready for buffer in module.buffers(recurse=False)]
    tensors += weights if sum(weight.nbytes for weight in weights) < COPIED_WEIGHTS else []
    values = [tensor.detach().clone() for tensor in tensors]
    with modes_kept(model), torch.no_grad():
        yield
    for module, held in zip(ready, attributes, strict=True):
        for name in vars(module).keys() - standard.keys() - held.keys():
            delattr(module, name)
        vars(module).update({name: value for name, value in held.items() if name in vars(module)})
    for container, content in zip(containers, contents, strict=True):
        refill(container, content)
    for tensor, value in zip(tensors, values, strict=True):
        if tensor.layout is torch.strided and not tensor.equal(value):
            tensor.data = value


def refill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(content)
    else:
        container.update(content)


def own_tensors(module: nn.Module) -> list[Any]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]
