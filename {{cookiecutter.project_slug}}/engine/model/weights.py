"""Weights: compare them cheaply, between ranks and over time, and load them."""

from __future__ import annotations

from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engine.base.errors import UserError, listed
from engine.launch.world import World


@torch.no_grad()
def checksums(tensors: dict[str, Tensor]) -> Tensor:
    """A row for each tensor: its sum and its norm."""
    figures = []
    for tensor in tensors.values():
        values = tensor if tensor.layout is torch.strided else tensor.to_sparse_coo().coalesce().values()
        values = torch.view_as_real(values) if values.is_complex() else values
        values = values if values.is_floating_point() else values.float()
        wide = torch.promote_types(values.dtype, torch.float32)
        figures += [values.sum(dtype=wide), torch.linalg.vector_norm(values, dtype=wide)]
    if not figures:
        return torch.zeros(0, 2, dtype=torch.float64)
    return torch.stack([figure.to(figures[0].device) for figure in figures]).cpu().double().view(-1, 2)


def differing_rows(one: Tensor, other: Tensor) -> list[bool]:
    """Beyond what another kind of processor would change."""
    one, other = one.nan_to_num(), other.nan_to_num()
    return list(((one - other).abs() > 1e-5 * one.abs().amax(1, keepdim=True)).any(1).tolist())


def differing_between_ranks(tensors: dict[str, Tensor], world: World) -> list[str]:
    """A collective."""
    if world.size == 1 or not tensors:
        return []
    own = checksums(tensors).nan_to_num()
    extremes = torch.stack([own, -own])
    with world.waiting():
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
    return list(compress(tensors, differing_rows(extremes[0], -extremes[1])))


def frozen_checksums(model: nn.Module) -> dict[str, Tensor]:
    frozen = {name: p for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}
    return dict(zip(frozen, checksums(dict(frozen)), strict=True))


def untouched_checksums(model: nn.Module, as_built: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of those frozen weights that are still exactly as they were built. A teacher is frozen, but it moves."""
    now = frozen_checksums(model) if as_built else {}
    return {name: row for name, row in now.items() if name in as_built and row.equal(as_built[name])}


def load_weights(model: nn.Module, weights: dict[str, Any], omitted: dict[str, Tensor]) -> None:
    """`omitted` are the checksums of frozen weights that were not saved, since build_model gives them."""
    built = {name: value for name, value in model.state_dict().items() if name in omitted}
    if built:
        changed = differing_rows(torch.stack([omitted[name] for name in built]), checksums(built))
        if any(changed):
            raise UserError(
                "The checkpoint holds only what trained, and build_model now gives other values for "
                f"{listed(compress(built, changed))}. Give it the same pretrained weights as before."
            )
        weights = weights | built
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            "The checkpoint does not fit the model. Use the options it was trained with or, with --init-from, "
            f"pass --init-partial to skip what does not fit.\n{error}"
        ) from None


def load_what_fits(model: nn.Module, weights: dict[str, Any]) -> str:
    """Return what was skipped, in words."""
    own = model.state_dict()
    fitting = {name: w for name, w in weights.items() if name in own and getattr(w, "shape", 0) == own[name].shape}
    if not fitting:
        raise UserError(f"No tensor of --init-from fits. It has {listed(weights)}; the model has {listed(own)}.")
    model.load_state_dict(fitting, strict=False)
    fresh = listed((name for name in own if name not in fitting), most=100) or "none"
    unused = listed((name for name in weights if name not in own), most=100) or "none"
    return f"Loaded {len(fitting)} tensors. Left as built: {fresh}. Not in the model: {unused}."
