"""Tables for the example task: numeric features and one label a row. What is unclear is refused, never guessed at."""

from __future__ import annotations

import csv
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from example.csv_files import ONLY_THE_TABLE, read_csv, refuse, with_decimal_points

ID_NAME = re.compile(r"(.*[_ ])?(?i:id)|.*[a-z]I[dD]")  # id, Sample ID, PassengerId
INVISIBLE = re.compile(r"[\x00\u200b\ufeff]|\x1b\[[\d;]*m")  # padding, spaces of no width, and colour codes


@dataclass
class Table:
    features: Tensor
    labels: list[str]  # empty for data that has none
    columns: list[str]  # the features' names; "#0", "#1" and so on if the file has no header
    label: str | None = None  # its column's name
    ids: dict[str, list[str]] = field(default_factory=dict)  # the other columns, as they were written
    empty_rows: Sequence[int] = ()  # data rows, from 1, that had only separators, and were left out


def generated_table() -> Table:
    """Points in and around a ball, which no linear model can tell apart."""
    points = torch.randn(4000, 4, generator=torch.Generator().manual_seed(0))
    labels = ["inside" if radius < 1.83 else "outside" for radius in points.norm(dim=1).tolist()]
    return Table(points, labels, [f"#{number}" for number in range(4)])


def read_table(
    path: Path,
    label: str | None,
    header: bool | None,
    columns: list[str] | None,
    id_columns: Sequence[str] | None = None,
    trained_label: str | None = None,
) -> Table:
    """`columns` and `trained_label` are the training table's, when this one must match it. Labels are then optional."""
    frame, separator = read_cells(path, label, header)
    is_npz = path.suffix.lower() == ".npz"
    if columns is None and is_npz and "label" not in frame:
        refuse(path, f"there are no labels. Save them as the array '{label or 'y'}'.")
    label = None if is_npz else label
    name: str | None
    if columns is None:
        name, id_names = find_label_and_ids(path, frame, label, id_columns)
    else:
        name, id_names = find_other_columns(path, frame, label, columns, trained_label, id_columns or [])
    ids = {str(each): frame[each].tolist() for each in id_names}
    frame = frame.drop(columns=[each for each in id_names if each != name])
    frame = frame if separator == "," else with_decimal_points(path, frame)
    labels = [] if name is None else label_texts(frame.pop(name))
    if columns is None and (frame.shape[1] == 0 or "" in labels or len(set(labels)) > max(20, len(labels) // 2)):
        problem = f"data row {labels.index('') + 1} has no label" if "" in labels else "no features, or no classes"
        about_ids = (
            f" If {id_names} are features, pass --id-columns with no name." if frame.shape[1] == 0 and ids else ""
        )
        refuse(path, f"{problem}. Is '{name}' the label? If not, pass --label.{about_ids}")
    features, names = features_of(path, frame, columns)
    return Table(features, labels, names, name, ids, sorted(set(range(1, frame.index[-1] + 1)) - set(frame.index)))


def read_cells(path: Path, label: str | None, header: bool | None) -> tuple[pd.DataFrame, str]:
    try:
        frame, separator = (read_npz(path, label), ",") if path.suffix.lower() == ".npz" else read_csv(path, header)
    except UnicodeError:
        refuse(path, "this is not UTF-8 text. Save it as 'CSV UTF-8'.")
    except pd.errors.ParserError as error:
        refuse(path, f"rows differ in length ({str(error).split(': ')[-1].strip()}). {ONLY_THE_TABLE}")
    except (OSError, ValueError, csv.Error, zipfile.BadZipFile) as error:
        refuse(path, f"cannot be read as a table: {str(error).strip()}")
    if frame.empty:
        refuse(path, "there are no rows.")
    first = frame.iloc[:, 0].astype(str).str.casefold()
    if first.iloc[-1] in ("total", "sum", "mean", "average") and first.eq(first.iloc[-1]).sum() == 1:
        refuse(
            path, f"the last row starts with '{frame.iloc[-1, 0]}'. If it is a summary, remove it; if not, move it up."
        )
    return frame, separator


def find_label_and_ids(path: Path, frame: pd.DataFrame, label: str | None, ids: Any) -> tuple[str, list[str]]:
    """In a training table. Unless they are given, IDs are the columns that are so named and never repeat a value."""
    if ids is None:
        ids = [name for name in frame if ID_NAME.fullmatch(name) and frame[name].is_unique and name != label]
    if unknown := [name for name in ids if name not in frame or name.startswith("#")]:
        refuse(path, f"--id-columns takes names from the header, which has no {unknown}. It has {list(frame)[:20]}.")
    name = label_column(path, frame, label, ids)
    return name, [each for each in ids if each != name]


def find_other_columns(
    path: Path, frame: pd.DataFrame, label: str | None, columns: list[str], trained_label: str | None, ids: Any
) -> tuple[str | None, list[str]]:
    """In a new table, the label and the IDs. A lone other column may be either, so it counts as both."""
    if frame.shape[1] <= len(columns):
        return None, []
    if columns[0] == "#0" or frame.columns[0] == "#0":  # with no names, only their order can match the columns
        return label_column(path, frame, label, []), []
    others = [name for name in frame if name not in columns]
    name = next((name for name in (label, trained_label) if name in others), None)
    may_be_labels = [each for each in others if each not in ids and not ID_NAME.fullmatch(each)]
    return name or (may_be_labels[0] if len(may_be_labels) == 1 else None), [each for each in others if each != name]


def features_of(path: Path, frame: pd.DataFrame, columns: list[str] | None) -> tuple[Tensor, list[str]]:
    names = [f"#{n}" if re.fullmatch(r"#\d+", column) else column for n, column in enumerate(map(str, frame))]
    if columns is not None and names != columns:
        if sorted(names) == sorted(columns):
            frame, names = frame[columns], columns
        elif len(names) != len(columns) or "#0" not in (names[0], columns[0]):
            refuse(path, f"the features are {names[:20]}, but the training table's are {columns[:20]}.")
    return torch.from_numpy(np.stack([numbers(path, frame[name]) for name in frame], 1)), names


def table_in_memory(rows: Any, columns: list[str], label: str | None) -> Table:
    """From a DataFrame with the training table's columns, or from rows of numbers in their order."""
    source = Path("The input")
    if isinstance(rows, pd.DataFrame) and columns[0] != "#0" and rows.columns.dtype.kind not in "iu":
        ids = {name: rows[name].astype(str).tolist() for name in rows if name not in (*columns, label)}
        features, _ = features_of(source, rows[[name for name in rows if name in columns]], columns)
        return Table(features, [], columns, ids=ids)
    if isinstance(rows, list) and isinstance(rows[0], tuple) and torch.is_tensor(rows[0][0]):
        rows = [row[0] for row in rows]  # samples of a TensorDataset
    values = np.asarray(rows)
    frame = pd.DataFrame(values.reshape(len(values), -1)).add_prefix("#")
    return Table(features_of(source, frame, columns)[0], [], columns)


def refuse_near_twins(classes: list[str]) -> None:
    spellings: dict[str, str] = {}
    for name in classes:
        other = spellings.setdefault(" ".join(name.casefold().split()), name)
        if other != name:
            raise SystemExit(f"Are {other!r} and {name!r} one class? Spell them alike, or pass --cased-labels.")


def read_npz(path: Path, label: str | None) -> pd.DataFrame:
    with np.load(path, allow_pickle=False) as arrays:
        features = [name for name in arrays if name != (label or "y")]
        if len(features) != 1:
            refuse(path, f"expected one array of features and the labels '{label or 'y'}', but found {list(arrays)}.")
        x = arrays[features[0]]
        frame = pd.DataFrame(x.reshape(len(x), -1), index=range(1, len(x) + 1)).add_prefix("#")
        if len(arrays) == 2:
            frame["label"] = arrays[label or "y"].astype(str).squeeze()
    return frame


def label_column(path: Path, frame: pd.DataFrame, label: str | None, ids: list[str]) -> str:
    names = list(frame.columns)
    if label is None:
        return ([name for name in names if name not in ids] or names)[-1]
    if label in names:
        return label
    if not re.fullmatch(r"-?\d+", label) or not -len(names) <= int(label) < len(names):
        refuse(path, f"there is no column '{label}' for --label. The columns are {names[:20]}.")
    return names[int(label)]


def label_texts(column: pd.Series) -> list[str]:
    column = column.str.normalize("NFC").str.replace(INVISIBLE, "", regex=True)  # as it looks
    return column.str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True).tolist()  # 3.0 is the class 3


def numbers(path: Path, column: pd.Series) -> np.ndarray:
    values = pd.to_numeric(column, errors="coerce").to_numpy(np.float32)
    bad = np.flatnonzero(~np.isfinite(values))
    if len(bad):
        cell = column.iloc[bad[0]]
        advice = " If that is the label, pass --label. If it is an ID, name it in a header, and pass --id-columns."
        hint = advice if len(bad) == len(values) else ""
        refuse(path, f"data row {bad[0] + 1} has {cell!r} in column '{column.name}', where a number must be.{hint}")
    return values
