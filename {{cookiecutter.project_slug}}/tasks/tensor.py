"""Classify the rows of a table. This file is yours to rewrite; README.md lists what a task can define."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from example.tables import Table, generated_table, read_table, refuse_near_twins, table_in_memory


@dataclass
class Options:
    data: Path | None = None  # a CSV or .npz file
    embeddings: bool = False  # predict.py also writes each row's embedding
    test_data: Path | None = None  # a file to test on (else a fifth of --data)
    label: str | None = None  # the label column: a name, or a number from 0 (last)
    id_columns: tuple[str, ...] | None = None  # columns that are not features (those named like id or sample_id)
    header: bool | None = None  # whether the first row names the columns (guessed)
    image: tuple[int, ...] = ()  # channels, height and width, if a row is a picture
    cased_labels: bool = False  # labels that differ only in capitals are other classes
    hidden: int = 256
    layers: int = 2
    dropout: float = 0.1
    noise: float = 0.1  # added to the standardised features in training


class Splits(dict[str, TensorDataset]):
    """The splits, with the names that `describe` stores for prediction."""

    names: dict[str, Any]


def prepare_data(options: Options) -> None:
    """Download or cache here. Since this exists, load_data runs on all ranks at once."""


def read(path: Path | None, options: Options, columns: list[str] | None = None, label: str | None = None) -> Table:
    """`columns` and `label` are those of the training table, which this one must match."""
    return (
        read_table(path, options.label, options.header, columns, options.id_columns, label)
        if path
        else generated_table()
    )


def labelled(table: Table, classes: list[str], path: Path | None) -> TensorDataset:
    number = {name: index for index, name in enumerate(classes)}
    if not table.labels or "" in table.labels:
        raise SystemExit(f"{path} needs a label in each row, under the same column name as in the training table.")
    if unknown := sorted(set(table.labels) - set(classes)):
        raise SystemExit(
            f"{path} has {unknown[:5]} in '{table.label}', but the classes are {classes[:20]}. Remove those rows."
        )
    return TensorDataset(table.features, torch.tensor([number[name] for name in table.labels]))


def load_data(options: Options) -> Splits:
    table = read(options.data, options)
    test = read(options.test_data, options, table.columns, table.label) if options.test_data else None
    classes = sorted({*table.labels, *(test.labels if test else [])})
    if not options.cased_labels:
        refuse_near_twins(classes)
    rows = labelled(table, classes, options.data)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    tenth = max(1, len(order) // 10)
    test_rows = 0 if test else 2 * tenth
    parts = {"train": order[tenth + test_rows :], "val": order[:tenth], "test": order[tenth : tenth + test_rows]}
    data = Splits({split: TensorDataset(*rows[part]) for split, part in parts.items()})
    if test:
        data["test"] = labelled(test, classes, options.test_data)
    data.names = {"columns": table.columns, "classes": classes, "label": table.label}
    if table.ids:
        data.names["summary"] = f"ID columns (not features): {', '.join(table.ids)}. --id-columns sets them."
    return data


def describe(data: Splits) -> dict[str, Any]:
    features = data["train"].tensors[0]
    spread = features.std(0, correction=0)
    # Dividing by a tiny spread would blow up a column that is nearly always the same, so its range has a say too.
    scale = torch.maximum(spread, (features.amax(0) - features.amin(0)) / 4)
    return {**data.names, "mean": features.mean(0), "scale": torch.where(scale > 0, scale, 1)}


def load_inputs(options: Options, spec: dict[str, Any], samples: Any = None) -> Any:
    if samples is None:
        table = read(options.data, options, spec["columns"], spec.get("label"))
    else:
        table = table_in_memory(samples, spec["columns"], spec.get("label"))
    if table.empty_rows:  # leaving it out would put every later prediction beside the wrong row
        raise SystemExit(f"{options.data}: data row {table.empty_rows[0]} has only separators. Remove it, or fill it.")
    is_by_position = "#0" in (*table.columns, *spec["columns"])
    if is_by_position and len(set(table.labels)) > 1 and set(table.labels).isdisjoint(spec["classes"]):
        advice = "Remove it." if "#0" in spec["columns"] else "Remove it, or add a header."
        raise SystemExit(f"{options.data}: column '{table.label}' is neither a feature nor the label. {advice}")
    ids = [dict(zip(table.ids, row, strict=True)) for row in zip(*table.ids.values(), strict=True)]
    return list(zip(table.features, ids, strict=True)) if ids else TensorDataset(table.features)


def load_test(options: Options, spec: dict[str, Any]) -> TensorDataset:
    return labelled(read(options.data, options, spec["columns"], spec.get("label")), spec["classes"], options.data)


class Model(nn.Module):
    def __init__(self, options: Options, spec: dict[str, Any]) -> None:
        super().__init__()
        self.mean, self.scale = nn.Buffer(spec["mean"].clone()), nn.Buffer(spec["scale"].clone())
        self.classes, self.noise, self.writes_embeddings = spec["classes"], options.noise, options.embeddings
        self.layers = nn.Sequential()  # lazy layers learn their input sizes from the data; train.py warms them up
        if options.image:
            self.layers.append(nn.Unflatten(1, options.image))
            for channels in (32, 64):
                self.layers.extend([nn.LazyConv2d(channels, 3, padding=1), nn.GELU()])
            self.layers.extend([nn.MaxPool2d(2), nn.Flatten()])
        for _ in range(options.layers):
            self.layers.extend([nn.LazyLinear(options.hidden), nn.GELU(), nn.Dropout(options.dropout)])
        self.layers.append(nn.LazyLinear(len(self.classes)))

    def forward(self, batch: Any, with_embeddings: bool = False) -> Any:
        """It takes a batch, or only its features."""
        x = ((batch if torch.is_tensor(batch) else batch[0]) - self.mean) / self.scale
        x = x + self.noise * torch.randn_like(x) if self.training else x
        *body, head = self.layers
        for layer in body:
            x = layer(x)
        return (head(x), x) if with_embeddings else head(x)


def build_model(options: Options, spec: dict[str, Any]) -> nn.Module:
    return Model(options, spec)


def step(model: Model, batch: list[Tensor]) -> dict[str, Tensor]:
    logits, target = model(batch[0]), batch[1]
    loss = nn.functional.cross_entropy(logits, target, reduction="none")  # one a row: train.py takes the mean
    return {"loss": loss, "accuracy": logits.argmax(1) == target}


def predict(model: Model, batch: list[Any]) -> dict[str, Any]:
    logits, embeddings = model(batch[0], with_embeddings=True)
    confidence, best = logits.softmax(1).max(1)
    columns = batch[1] if isinstance(batch[-1], dict) else {}  # the IDs
    columns = columns | {"prediction": [model.classes[index] for index in best.tolist()], "confidence": confidence}
    return columns | {"embedding": embeddings} if model.writes_embeddings else columns
