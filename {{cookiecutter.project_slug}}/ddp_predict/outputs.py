"""The output: a table with a row for each input, or tensors of any length."""

from __future__ import annotations

import csv
import io
import json
import os
import re
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

import train
from train import Row, UserError

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def is_for_tensors(path: Path) -> bool:
    return path.suffix.lower() in (".pt", ".pth", ".npz")


def as_columns(result: Any) -> Row:
    return on_host(result if isinstance(result, dict) else {"prediction": result})


def columns_for(path: Path, columns: Row, size: int) -> Row:
    """What the task's predict returned for `size` inputs, as plain values that can go to rank 0."""
    for name, values in columns.items():
        has_rows = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
        if not has_rows or (len(values) != size and not is_for_tensors(path)):
            raise UserError(
                f"predict must return one '{name}' for each of the {size} inputs, as a tensor or list. "
                "For outputs of other lengths, such as one a node, give --output a .pt or .npz file."
            )
    if is_for_tensors(path):
        return dict(columns)
    return {str(name): as_cells(values) for name, values in columns.items()}


def on_host(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: on_host(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(on_host, value))
    return value.tolist() if hasattr(value, "tolist") else value  # from NumPy


def as_cells(values: Any) -> Any:
    if isinstance(values, Tensor) and values.dim() == 1:
        return values
    return [cell(value) for value in (values.tolist() if isinstance(values, Tensor) else values)]


def cell(value: Any) -> str:
    """A spreadsheet runs text that starts like a formula, so such text gets a leading apostrophe."""
    value = value.tolist() if isinstance(value, Tensor) else value
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=lambda part: getattr(part, "tolist", part.__str__)())
    text = "" if value is None else str(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not NUMBER.fullmatch(text)
    return "'" + text if is_formula and not isinstance(value, float) else text


def joined_columns(outputs: Any) -> Row:
    joined = train.join_outputs(list(outputs))
    if left_out := [name for part in outputs for name in part if name not in joined]:
        raise UserError(f"predict's '{left_out[0]}' has another width in each batch. Return a list of 1-D tensors.")
    return joined


def write_predictions(path: Path, parts: list[Any]) -> None:
    """The file appears whole or not at all."""
    _, _, sizes, samples, outputs = zip(*parts, strict=True)
    joined = joined_columns(outputs)
    order = torch.tensor(list(chain(*samples))).argsort()
    is_in_order = order.equal(torch.arange(len(order)))  # not with sample_sizes, which sorts the inputs by size
    uneven = [name for name, values in joined.items() if len(values) != sum(sizes)]
    if uneven and not (is_in_order and is_for_tensors(path)):
        raise UserError(f"predict must return one '{uneven[0]}' for each input, in every batch. A list will do.")
    columns: Row = {"input": torch.arange(sum(sizes))}
    for name, values in joined.items():
        columns[name] = values if is_in_order else in_order(values, order)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("wb") as file:
        if path.suffix.lower() == ".npz":
            np.savez(file, **as_tensors(columns))
        elif is_for_tensors(path):
            torch.save(as_tensors(columns), file)
        else:
            write_table(columns, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def in_order(values: Any, order: Tensor) -> Any:
    return values[order] if isinstance(values, Tensor) else [values[place] for place in order.tolist()]


def as_tensors(columns: Row) -> Row:
    """A list with a tensor for each input is joined, and NAME_input says whose each row is."""
    tensors = {}
    for name, values in columns.items():
        tensors[name] = values
        if isinstance(values, list) and values and isinstance(values[0], Tensor):
            rows = [torch.atleast_1d(value) for value in values]
            tensors[name] = torch.cat(rows)
            tensors[f"{name}_input"] = torch.repeat_interleave(torch.tensor([len(each) for each in rows]))
    return tensors


def write_table(columns: Row, file: IO[bytes]) -> None:
    text = io.TextIOWrapper(file, encoding="utf-8", newline="", write_through=True)
    writer = csv.writer(text)
    writer.writerow(map(cell, columns))
    writer.writerows(zip(*(c.tolist() if isinstance(c, Tensor) else c for c in columns.values()), strict=True))
    text.detach()
