"""What the example task predicts: a class, several labels, or numbers. Also the folds, which follow the targets."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData

FOLDS = 5
VALIDATION_TURNS = (0, 3, 5, 8)  # of every ten graphs in the next fold: a tenth of those that are not tested on


def stack_targets(graphs: list[HeteroData]) -> Tensor:
    """Give each graph its y as `target`, one row of one dtype for all, and return the rows."""
    rows = [torch.as_tensor(getattr(graph, "y", [])).flatten() for graph in graphs]
    for number, row in enumerate(rows):
        if len(row) == 0 or len(row) != len(rows[0]):
            wanted = f"{len(rows[0])} value(s), as graph 0 has" if len(rows[0]) else "a class, labels or numbers"
            raise SystemExit(f"Graph {number} needs {wanted} as its y, but has {row.tolist()[:9]}.")
    targets = torch.stack(rows)
    if targets.isinf().any():
        advice = "If a number or a label is missing, use NaN. If a class is missing, remove that graph."
        raise SystemExit(f"Graph {int(targets.isinf().nonzero()[0, 0])} has an infinite y. {advice}")
    targets = targets.float() if targets.is_floating_point() else targets.long()
    for graph, row in zip(graphs, targets, strict=True):
        del graph.y
        graph.target = row[None]
    return targets


def describe_targets(wanted: str, every: Tensor, trained_on: Tensor) -> dict[str, Any]:
    known = every[~every.isnan()]  # NaN marks a missing value
    is_binary = bool(((known == 0) | (known == 1)).all())
    if wanted == "auto" and every.shape[1] == 1 and not every.is_floating_point():
        wanted = "classes"
    elif wanted == "auto":
        wanted = "multi_label" if is_binary else "regression"
    if wanted == "classes":
        if every.shape[1] > 1 or (every % 1 != 0).any():
            raise SystemExit("--target classes needs one whole number as each graph's y.")
        classes = every.long().unique().tolist()
        return {"target": wanted, "classes": classes, "outputs": len(classes)}
    if wanted == "multi_label" and not is_binary:
        raise SystemExit("--target multi_label needs 0, 1 or NaN in each graph's y.")
    mean = trained_on.double().nanmean(0).nan_to_num()
    spread = (trained_on - mean).square().nanmean(0).sqrt().nan_to_num()
    return {"target": wanted, "outputs": len(mean), "mean": mean.float(), "spread": spread.where(spread > 0, 1).float()}


def with_known_targets(graphs: list[HeteroData], spec: dict[str, Any]) -> list[HeteroData]:
    """Graphs to test a trained model on."""
    targets = stack_targets(graphs)
    found = describe_targets(spec["target"], targets, targets)
    if unknown := sorted(set(found.get("classes", [])) - set(spec.get("classes", []))):
        raise SystemExit(f"Training had no class {unknown}, only {spec['classes']}. Remove those graphs.")
    if "classes" not in spec and found["outputs"] != spec["outputs"]:
        raise SystemExit(f"Each y has {found['outputs']} value(s). Give it {spec['outputs']}, as in training.")
    return list(graphs)


def stratified_fold(targets: Tensor, fold: int) -> dict[str, list[int]]:
    """Graphs are lined up by their targets, and dealt to the folds in turn."""
    if fold not in range(FOLDS) or len(targets) < FOLDS:
        raise SystemExit(
            f"--fold takes 0 to {FOLDS - 1}, and needs {FOLDS} graphs or more. It is {fold}, of {len(targets)}."
        )
    shuffled = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0)).tolist()
    keys = targets.nan_to_num(-1).tolist()
    parts: dict[str, list[int]] = {"train": [], "val": [], "test": []}
    for place, index in enumerate(sorted(shuffled, key=keys.__getitem__)):
        turn, own_fold = divmod(place, FOLDS)
        validates = own_fold == (fold + 1) % FOLDS and turn % 10 in VALIDATION_TURNS
        held_out = "val" if validates else "train"
        parts["test" if own_fold == fold else held_out].append(index)
    return {split: sorted(indices) for split, indices in parts.items()}


class Target(nn.Module):
    """From the model's outputs to losses and scores, and to predictions in the data's own terms."""

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__()
        self.kind = spec["target"]
        self.classes = nn.Buffer(torch.tensor(spec.get("classes", []), dtype=torch.long))
        self.mean = nn.Buffer(spec.get("mean", torch.zeros(0)).clone())
        self.spread = nn.Buffer(spec.get("spread", torch.ones(0)).clone())

    def in_own_units(self, outputs: Tensor) -> Tensor:
        """The network learns standardised numbers. Logits stay as they are."""
        return outputs * self.spread + self.mean if self.kind == "regression" else outputs

    def scores(self, outputs: Tensor, y: Tensor) -> dict[str, Tensor]:
        """One loss for each graph, or for each of its known values: train.py takes the mean."""
        if self.kind == "classes":
            target = torch.searchsorted(self.classes, y[:, 0].long())
            smoothing = 0.2 if self.training else 0.0  # against learning noisy labels by heart
            loss = nn.functional.cross_entropy(outputs, target, reduction="none", label_smoothing=smoothing)
            return {"loss": loss, "accuracy": outputs.argmax(1) == target}
        is_known, y = ~y.isnan(), y.float().nan_to_num()
        if self.kind == "multi_label":
            loss = nn.functional.binary_cross_entropy_with_logits(outputs, y, reduction="none")
            return {"loss": loss[is_known], "accuracy": ((outputs > 0) == y)[is_known]}
        error = outputs - y
        return {"loss": (error / self.spread)[is_known].square(), "mae": error[is_known].abs()}

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        if self.kind == "classes":
            confidence, best = outputs.softmax(1).max(1)
            return {"prediction": self.classes[best], "confidence": confidence}
        if self.kind == "multi_label":
            return {"prediction": (outputs > 0).long().squeeze(1), "probability": outputs.sigmoid().squeeze(1)}
        return {"prediction": outputs.squeeze(1)}
