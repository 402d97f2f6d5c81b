"""Records the model's side of training: `forward`, `backward`, `zero_grad`, `step`, and `prefixed_keys`."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ddp_smoke.observer.events import record, user_lines
from ddp_smoke.observer.inside.digests import digest, generator_states, leaves, tensor_digest, torch_generator_state
from ddp_smoke.observer.inside.patching import wrap


class Progress(threading.local):
    def __init__(self) -> None:
        self.call: dict[str, Any] | None = None  # what is known of the outermost call that is running
        self.lines: set[tuple[str, bool]] = set()  # the forward passes since the last batch or backward pass
        self.steps: list[dict[str, Any]] = []  # those that are running: one optimizer may call another
        self.generator: tuple[int, int] | None = None  # torch's seed and state when the last batch came
        self.states: dict[str, tuple[int, int]] = {}  # all generators' at the last backward pass


now = Progress()
step_numbers, optimizer_numbers = itertools.count(1), itertools.count()
made_at: dict[int, str] = {}  # the user's line, by the object's id
models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # the outermost modules
wrappers: weakref.WeakValueDictionary[int, DDP] = weakref.WeakValueDictionary()
described: weakref.WeakKeyDictionary[Any, tuple[int, list[int]]] = weakref.WeakKeyDictionary()  # optimizers


def install() -> None:
    remember_lines(torch.optim.Optimizer, DDP)
    wrap(nn.Module, "_call_impl")(call_module)
    wrap(torch.autograd, "backward")(backward)
    wrap(torch, "save")(save)
    for owner in (torch.optim.Optimizer, nn.Module):
        wrap(owner, "zero_grad")(zero_grad)
    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)

    @wrap(DDP, "__init__")
    def _(old: Any, self: DDP, *arguments: Any, **keywords: Any) -> None:
        old(self, *arguments, **keywords)
        wrappers[id(self)] = self


def user_line() -> str:
    return next(iter(user_lines()), "")


def remember_lines(*classes: type) -> None:
    def construct(old: Any, self: Any, *arguments: Any, **keywords: Any) -> None:
        made_at[id(self)] = user_line()
        old(self, *arguments, **keywords)

    for each in classes:
        wrap(each, "__init__")(construct)


def inputs_digest(*inputs: Any) -> int:
    return digest([leaf for leaf in leaves(inputs) if isinstance(leaf, torch.Tensor)])


def drawn_since_batch() -> int | None:
    """The state of torch's generator, if numbers were drawn from it. Seeding it anew does not count."""
    seed, state = torch_generator_state()
    return state if now.generator and now.generator[0] == seed and now.generator[1] != state else None


def call_module(old: Any, module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    if now.call is None and not torch.jit.is_tracing() and next(module.parameters(), None) is not None:
        return call_model(old, module, arguments, keywords)
    if now.call and isinstance(module, DDP):
        now.call["syncs"] = module.require_backward_grad_sync
    if now.call and not module._modules and len(now.call["inputs"]) == 1:  # a model may take only a part of its input
        now.call["inputs"].append(inputs_digest(arguments, keywords))
    return old(module, *arguments, **keywords)


def call_model(old: Any, model: nn.Module, arguments: Any, keywords: Any) -> Any:
    models[id(model)] = model
    line = (user_line(), torch.is_grad_enabled())
    call: dict[str, Any] = {}
    if line not in now.lines:
        now.lines.add(line)
        call["inputs"] = [inputs_digest(arguments, keywords)]
        call["syncs"] = None  # unless it goes through DDP
        call["bypasses"] = any(model is part for ddp in wrappers.values() for part in ddp.module.modules())
        states = generator_states()
        call["generators"] = [name for name, state in now.states.items() if states[name] != state]
        call["drawn"] = drawn_since_batch() if len(now.lines) == 1 else None
    now.call, state = call, call and torch_generator_state()
    try:
        output = call_module(old, model, *arguments, **keywords)
    finally:
        now.call = None
    if call:
        call["is_random"] = state != torch_generator_state()
        is_one_column = type(output) is torch.Tensor and not output.is_nested and output.shape[1:2] == (1,)
        record("forward", has_grad=line[1], is_training=model.training, is_one_column=is_one_column, **call)
    return output


def backward(old: Any, tensors: Any, *arguments: Any, **keywords: Any) -> None:
    if now.call is not None:  # activation checkpointing calls it again, and a model may call it itself
        if now.call:
            record_backward(tensors)
        return old(tensors, *arguments, **keywords)
    record_backward(tensors)
    now.call = {}  # what activation checkpointing computes again is not a forward pass of the user's
    try:
        return old(tensors, *arguments, **keywords)
    finally:
        now.call = None


def record_backward(loss: Any) -> None:
    now.lines.clear()
    now.generator, now.states = None, generator_states()
    record("backward", loss=digest(loss), is_zero=not any(map(is_nonzero, leaves(loss))))


def zero_grad(old: Any, *arguments: Any, **keywords: Any) -> None:
    record("zero_grad")
    return old(*arguments, **keywords)


def is_nonzero(tensor: Any) -> bool:
    with suppress(Exception), torch._C.DisableTorchFunction():
        return bool((tensor._values() if tensor.is_sparse else tensor).any())
    return True


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients_of(optimizer: Any) -> list[int | None]:
    """For each parameter, None if it has no gradient, 0 if that is zero, and otherwise its digest."""
    gradients = [parameter.grad for parameter in parameters_of(optimizer)]
    return [None if each is None else (tensor_digest(each) or 1) if is_nonzero(each) else 0 for each in gradients]


def number_of(optimizer: Any) -> int:
    """It records an `optimizer` event for a new one, and for one whose parameters have changed."""
    parameters = parameters_of(optimizer)
    number, ids = described.get(optimizer, (-1, None))
    if ids != list(map(id, parameters)):
        number = next(optimizer_numbers)
        described[optimizer] = number, list(map(id, parameters))
        record("optimizer", at=made_at.get(id(optimizer), ""), number=number, parameters=describe(parameters))
    return number


def describe(parameters: list[torch.Tensor]) -> list[dict[str, Any]]:
    known: dict[int, dict[str, Any]] = {}
    for model in models.values():
        known |= {id(each): {"name": f"{type(model).__name__}.{name}"} for name, each in model.named_parameters()}
    for ddp in wrappers.values():
        is_whole = ddp.process_group.size() == torch.distributed.get_world_size()
        for name, each in ddp.module.named_parameters():
            is_own = name in ddp.parameters_to_ignore or not is_whole
            known[id(each)] = {"name": name, "ddp": made_at[id(ddp)], "may_differ": is_own}
    rows = []
    for each in parameters:
        shape = None if nn.parameter.is_lazy(each) else list(each.shape)
        is_sharded = type(each).__name__ in ("DTensor", "FlatParameter")
        plain = {"name": "", "shape": shape, "ddp": None, "may_differ": is_sharded, "is_frozen": not each.requires_grad}
        rows.append(plain | known.get(id(each), {}))
    return rows


def before_step(optimizer: Any, arguments: Any, keywords: Any) -> None:
    """The weights are read before the step, since some scripts average or broadcast them after it."""
    step: dict[str, Any] = {}
    if not now.steps:
        step["weights"] = list(map(tensor_digest, parameters_of(optimizer)))
        step["rates"] = [str(group.get("lr")) for group in optimizer.param_groups]
        if not any(map(callable, [*arguments[1:], *keywords.values()])):  # a closure has yet to compute them
            step["gradients"] = gradients_of(optimizer)
    now.steps.append(step)


def after_step(optimizer: Any, *_: Any) -> None:
    if step := now.steps.pop():
        step["gradients"] = step.get("gradients") or gradients_of(optimizer)
        record("step", optimizer=number_of(optimizer), number=next(step_numbers), **step)


def save(old: Any, obj: Any, *arguments: Any, **keywords: Any) -> Any:
    for part in [obj, *obj.values()] if isinstance(obj, Mapping) and wrappers else []:
        keys = [str(key).removeprefix("_orig_mod.") for key in part] if isinstance(part, Mapping) else []
        if keys and all(key.startswith("module.") for key in keys):
            record("prefixed_keys", key=keys[0])
    return old(obj, *arguments, **keywords)
