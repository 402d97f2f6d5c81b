"""Classify the rows of a table. This file is yours to rewrite; README.md lists what a task can define."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from tables import Table, generated_table, read_table


@dataclass
class Options:
    data: Path | None = field(default=None, metadata={"help": "a CSV or .npz file"})
    test_data: Path | None = field(default=None, metadata={"help": "a file to test on (else a fifth of --data)"})
    label: str | None = field(default=None, metadata={"help": "the label column: a name, or a number from 0 (last)"})
    header: bool | None = field(default=None, metadata={"help": "whether the first row names the columns (guessed)"})
    image: tuple[int, ...] = field(default=(), metadata={"help": "channels, height and width, if a row is a picture"})
    hidden: int = 256
    layers: int = 2
    dropout: float = 0.1
    noise: float = field(default=0.1, metadata={"help": "added to the standardised features in training"})


class Splits(dict[str, TensorDataset]):
    """The splits, with the names that `describe` stores for prediction."""

    names: dict[str, Any]


def prepare_data(options: Options) -> None:
    """Download or cache here. Since this exists, load_data runs on all ranks at once."""


def read(path: Path | None, options: Options, columns: list[str] | None = None) -> Table:
    return read_table(path, options.label, options.header, columns) if path else generated_table()


def load_data(options: Options) -> Splits:
    table = read(options.data, options)
    test = read(options.test_data, options, table.columns) if options.test_data else None
    if test and not test.labels:
        raise SystemExit(f"{options.test_data} has no label column.")
    classes = sorted({*table.labels, *(test.labels if test else [])})
    number = {name: index for index, name in enumerate(classes)}

    def dataset(source: Table, rows: Any) -> TensorDataset:
        return TensorDataset(source.features[rows], torch.tensor([number[name] for name in source.labels])[rows])

    order = torch.randperm(len(table.labels), generator=torch.Generator().manual_seed(0))
    tenth = max(1, len(order) // 10)
    test_rows = 0 if test else 2 * tenth
    data = Splits(train=dataset(table, order[tenth + test_rows :]), val=dataset(table, order[:tenth]))
    data["test"] = dataset(test, slice(None)) if test else dataset(table, order[tenth : tenth + test_rows])
    data.names = {"columns": table.columns, "classes": classes}
    return data


def describe(data: Splits) -> dict[str, Any]:
    features = data["train"].tensors[0]
    spread = features.std(0, correction=0)
    # Dividing by a tiny spread would blow up a column that is nearly always the same, so its range has a say too.
    scale = torch.maximum(spread, (features.amax(0) - features.amin(0)) / 4)
    return {**data.names, "mean": features.mean(0), "scale": torch.where(scale > 0, scale, 1)}


def load_inputs(options: Options, spec: dict[str, Any]) -> TensorDataset:
    return TensorDataset(read(options.data, options, spec["columns"]).features)


class Model(nn.Module):
    def __init__(self, options: Options, spec: dict[str, Any]) -> None:
        super().__init__()
        self.mean, self.scale = nn.Buffer(spec["mean"].clone()), nn.Buffer(spec["scale"].clone())
        self.classes, self.noise = spec["classes"], options.noise
        self.layers = nn.Sequential()  # lazy layers learn their input sizes from the data; train.py warms them up
        if options.image:
            self.layers.append(nn.Unflatten(1, options.image))
            for channels in (32, 64):
                self.layers.extend([nn.LazyConv2d(channels, 3, padding=1), nn.GELU()])
            self.layers.extend([nn.MaxPool2d(2), nn.Flatten()])
        for _ in range(options.layers):
            self.layers.extend([nn.LazyLinear(options.hidden), nn.GELU(), nn.Dropout(options.dropout)])
        self.layers.append(nn.LazyLinear(len(self.classes)))

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.mean) / self.scale
        return self.layers(x + self.noise * torch.randn_like(x) if self.training else x)


def build_model(options: Options, spec: dict[str, Any]) -> nn.Module:
    return Model(options, spec)


def step(model: Model, batch: list[Tensor]) -> dict[str, Tensor]:
    logits, target = model(batch[0]), batch[1]
    loss = nn.functional.cross_entropy(logits, target, reduction="none")  # one a row: train.py takes the mean
    return {"loss": loss, "accuracy": logits.argmax(1) == target}


def predict(model: Model, batch: list[Tensor]) -> dict[str, Any]:
    confidence, best = model(batch[0]).softmax(1).max(1)
    return {"prediction": [model.classes[index] for index in best.tolist()], "confidence": confidence}
