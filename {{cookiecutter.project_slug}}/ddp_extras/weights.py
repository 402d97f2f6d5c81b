"""Loading weights, for --init-from and for predicting, and leaving frozen ones out, for --save-trained-only."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ddp_extras import UserError
from ddp_extras.checkpoints import Checkpoint, read_weights
from ddp_extras.notices import listed, say

Weights = dict[str, Any]


def start_weights(model: nn.Module, config: Any, is_new_run: bool, on_rank_zero: Callable[..., Any]) -> Checkpoint:
    """Apply --init-from. Return the checksums of the weights that checkpoints may leave out."""
    frozen = frozen_parameters(model) if config.save_trained_only else {}
    as_built = {name: checksum(parameter) for name, parameter in frozen.items()}
    if config.init_from and is_new_run:
        start = on_rank_zero(read_weights, config.init_from)
        if config.init_partial:
            say(load_what_fits(model, start["model"]))
        else:
            load_weights(model, start)
    return {"omitted": as_built}


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Lazy layers take their shapes from the checkpoint, so no data need reach them first."""
    materialize(model, with_names_of(model, checkpoint["model"]), checkpoint.get("unreached", []))
    try:
        model.load_state_dict(complete_weights(model, checkpoint["model"], checkpoint.get("omitted", {})))
    except RuntimeError as error:
        raise UserError(
            "The checkpoint does not fit the model. Use the options it was trained with or, with --init-from, "
            f"pass --init-partial to skip what does not fit.\n{error}"
        ) from None


def load_what_fits(model: nn.Module, weights: Weights) -> str:
    """Return what was skipped, in words."""
    own, weights = model.state_dict(), with_names_of(model, weights)
    shapes = {name: value.shape for name, value in own.items() if torch.is_tensor(value)}
    fitting = {name: value for name, value in weights.items() if getattr(value, "shape", 0) == shapes.get(name)}
    if not fitting:
        raise UserError(f"No tensor of --init-from fits. It has {listed(weights)}; the model has {listed(own)}.")
    model.load_state_dict(fitting, strict=False)
    fresh = listed((name for name in own if name not in fitting), most=100) or "none"
    unused = listed((name for name in weights if name not in own), most=100) or "none"
    return f"Loaded {len(fitting)} tensors. Left as built: {fresh}. Not in the model: {unused}."


def plain_name(name: str) -> str:
    """Without what torch.compile adds."""
    return name.replace("_orig_mod.", "")


def refilled(original: Weights, items: Weights) -> Weights:
    result = copy.copy(original)  # a state dict also holds its layers' versions
    result.clear()
    result.update(items)
    return result


def with_plain_names(weights: Weights) -> Weights:
    return refilled(weights, {plain_name(name): value for name, value in weights.items()})


def with_names_of(model: nn.Module, weights: Weights) -> Weights:
    """Wrappers such as DDP, a Lightning module and torch.compile each add a prefix."""
    own = {plain_name(name): name for name in model.state_dict(keep_vars=True)}
    prefixes = {plain_name(name).partition(".")[0] + "." for name in weights}
    wrappers = ("module.", "model.", *(prefixes if len(prefixes) == 1 else ()))

    def own_name(name: str) -> str:
        plain = plain_name(name)
        while plain not in own and plain.startswith(wrappers):
            plain = plain.partition(".")[2]
        return own.get(plain, name)

    return refilled(weights, {own_name(name): value for name, value in weights.items()})


# ---- Lazy layers


def materialize(model: nn.Module, weights: Weights, unreached: list[str]) -> None:
    def refuse(name: str, *_: Any) -> NoReturn:
        raise UserError(f"The lazy layer '{name}' was called, but training never reached it, so it has no weights.")

    lazy = {name: x for name, x in chain(model.named_parameters(), model.named_buffers()) if is_lazy(x)}
    for layer in model.modules():
        may_draw = hasattr(layer, "initialize_parameters") or any(map(is_lazy, layer.parameters(recurse=False)))
        if may_draw and any(map(is_lazy, layer.parameters())):
            guard_first_call(layer)
    for name in lazy.keys() & weights.keys():
        owner: Any = model.get_submodule(name.rpartition(".")[0])
        lazy[name].materialize(weights[name].shape)  # type: ignore[attr-defined]
        if getattr(owner, "num_features", None) == 0:  # torch's lazy norm layers learn it only while they are lazy
            owner.num_features = len(weights[name])
        if plain_name(name) in map(plain_name, unreached):
            owner.register_forward_pre_hook(partial(refuse, name.rpartition(".")[0]), prepend=True)


def guard_first_call(layer: nn.Module) -> None:
    """A lazy layer may draw new weights at its first call, over the loaded ones. Then undo that, and call it again."""
    before: list[Tensor] = []

    def remember(called: nn.Module, *_: Any) -> None:
        before[:] = [parameter.detach().clone() for parameter in called.parameters()]

    def undo(called: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        for hook in hooks if called is layer else []:  # a copy of the layer shares these functions
            hook.remove()
        pairs = list(zip(called.parameters(), before, strict=True))
        if all(parameter.equal(value) for parameter, value in pairs):
            return output
        for parameter, value in pairs:
            parameter.data.copy_(value)
        return called.forward(*args, **kwargs)

    hooks = [
        layer.register_forward_pre_hook(remember, prepend=True),
        layer.register_forward_hook(undo, with_kwargs=True),
    ]


# ---- Frozen weights that are not saved


def frozen_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): x for name, x in model.named_parameters(remove_duplicate=False) if not x.requires_grad}


def checksum(tensor: Tensor) -> list[float]:
    """The sum and the norm, in float64, so that every device finds the same."""
    values = tensor.detach().to_dense()
    values = torch.view_as_real(values) if values.is_complex() else values
    values = (values.cpu() if values.is_mps else values).double()
    return [float(values.sum()), float(values.square().sum().sqrt())]


def complete_weights(model: nn.Module, weights: Weights, omitted: Weights, originals: Weights | None = None) -> Weights:
    """Add what was left out, from the model itself or from `originals`, if the checksums show that it is the same."""

    def is_same(tensor: Tensor, stored: list[float]) -> bool:
        found = checksum(tensor)
        return all(abs(one - other) <= 1e-5 * max(map(abs, found)) for one, other in zip(found, stored, strict=False))

    own = with_plain_names(model.state_dict()) | (originals or {}) if omitted else {}
    built = {name: own[name] for name in omitted if name in own}
    if changed := [name for name, tensor in built.items() if is_lazy(tensor) or not is_same(tensor, omitted[name])]:
        raise UserError(
            f"The checkpoint holds only what trained, and the model now gives other values for {listed(changed)}. "
            "Give build_model the same pretrained weights as before. If this run itself changed them, run it again."
        )
    return with_names_of(model, refilled(weights, {**weights, **built}))


class SavedWeights:
    """What a run's checkpoints hold of its weights: plain names, and no frozen tensor that is still as it was built."""

    def __init__(self, model: nn.Module, as_built: Weights, unreached: list[str]) -> None:
        lazy_layers = {plain_name(name).rpartition(".")[0] for name in unreached}  # the warm-up made and froze these
        self.as_built = {name: sums for name, sums in as_built.items() if name.rpartition(".")[0] not in lazy_layers}
        self.frozen = {name: x for name, x in frozen_parameters(model).items() if name in self.as_built}
        self.originals: Weights = {}  # of those that have changed since: an earlier best.pt may lack them

    def remember(self, is_changing: Callable[[str, Tensor], bool]) -> None:
        for name in [name for name, parameter in self.frozen.items() if is_changing(name, parameter)]:
            self.originals[name] = self.frozen.pop(name).detach().to("cpu", copy=True)

    def trimmed(self, checkpoint: Checkpoint) -> Checkpoint:
        parts = {key: with_plain_names(checkpoint[key]) for key in ("model", "unaveraged_model") if key in checkpoint}
        omitted = {}
        for name, as_built in self.as_built.items():  # a teacher is frozen too, but it moves
            if all(name in weights and checksum(weights[name]) == as_built for weights in parts.values()):
                omitted[name] = as_built
                for weights in parts.values():
                    del weights[name]
        return checkpoint | parts | {"omitted": omitted}
