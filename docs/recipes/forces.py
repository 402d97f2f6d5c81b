"""Energies and forces. One term is a mean over molecules and the other over atoms, so each has its own count."""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.utils import scatter


def molecule() -> Data:
    """Atoms that repel each other."""
    atoms = int(torch.randint(3, 12, ()))
    pos = torch.randn(atoms, 3, requires_grad=True)
    pairs = (1 - torch.eye(atoms)).nonzero().T
    energy = (-(pos[pairs[0]] - pos[pairs[1]]).norm(dim=1)).exp().sum()
    force = -torch.autograd.grad(energy, pos)[0]
    return Data(pos=pos.detach(), edge_index=pairs, energy=energy.detach()[None], force=force)


def load_data(options: Any) -> dict[str, list[Data]]:
    return {"train": [molecule() for _ in range(640)], "val": [molecule() for _ in range(128)]}


def build_model(options: Any, spec: Any) -> nn.Module:
    return nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, 1))  # a pair's energy, from its distance


@torch.enable_grad()  # evaluation has no gradients otherwise, and a force is one
def step(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    pos, (one, other) = batch.pos.requires_grad_(), batch.edge_index
    pair_energies = model((pos[one] - pos[other]).norm(dim=1, keepdim=True))[:, 0]
    energy = scatter(pair_energies, batch.batch[one], dim_size=batch.num_graphs)
    force = -torch.autograd.grad(energy.sum(), pos, create_graph=model.training)[0]
    return {"energy_mae": (energy - batch.energy).abs(), "force_mae": (force - batch.force).abs()}


def batch_loss(outputs: dict[str, Tensor]) -> Tensor:
    return outputs["energy_mae"].mean() + 10 * outputs["force_mae"].mean()
