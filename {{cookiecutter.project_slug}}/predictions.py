"""The files that predict.py writes: a table with a row for each input, or tensors of any length."""

from __future__ import annotations

import csv
import io
import json
import re
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from engine.base.errors import UserError
from engine.run.folder import write_whole
from engine.scoring.evaluation import KeptOutputs, joined_in_order
from engine.scoring.outputs import host_copy

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def is_for_tensors(path: Path) -> bool:
    return path.suffix.lower() in (".pt", ".pth", ".npz")


def columns_for(path: Path, result: Any, size: int) -> dict[str, Any]:
    """What the task's predict returned for `size` inputs, as plain values that can go to rank 0."""
    columns = host_copy(result if isinstance(result, dict) else {"prediction": result})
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


def write_predictions(path: Path, shares: list[tuple[Any, ...]]) -> int:
    """The file appears whole or not at all. Return how many inputs it covers."""
    parts = [KeptOutputs(*share) for share in shares]
    inputs = sum(part.size for part in parts)
    joined = joined_in_order(parts)
    columns = {"input": torch.arange(inputs)} | {name: joined[name] for name in [*joined, *joined.refusals]}
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".npz":
        arrays: Any = {name: np.asarray(values) for name, values in as_tensors(columns).items()}
        write_whole(path, lambda file: np.savez(file, **arrays))
    elif is_for_tensors(path):
        write_whole(path, partial(torch.save, as_tensors(columns)))
    elif uneven := [name for name, values in columns.items() if len(values) != inputs]:
        raise UserError(f"predict returned '{uneven[0]}' for only some of the inputs. Return it for every batch.")
    else:
        write_whole(path, partial(write_table, columns))
    return inputs


def as_tensors(columns: dict[str, Any]) -> dict[str, Any]:
    """A list with a tensor for each input is joined, and NAME_input says whose each row is."""
    tensors = {}
    for name, values in columns.items():
        tensors[name] = values
        if isinstance(values, list) and values and isinstance(values[0], Tensor):
            rows = [torch.atleast_1d(value) for value in values]
            tensors[name] = torch.cat(rows)
            tensors[f"{name}_input"] = torch.repeat_interleave(torch.tensor([len(each) for each in rows]))
    return tensors


def write_table(columns: dict[str, Any], file: IO[bytes]) -> None:
    text = io.TextIOWrapper(file, encoding="utf-8", newline="", write_through=True)
    writer = csv.writer(text)
    writer.writerow(map(cell, columns))
    writer.writerows(zip(*(c.tolist() if isinstance(c, Tensor) else c for c in columns.values()), strict=True))
    text.detach()
