"""Tables for the example task: numeric features and one label a row. What is unclear is refused, never guessed at."""

from __future__ import annotations

import csv
import io
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import torch
from torch import Tensor

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
ONLY_THE_TABLE = "Remove any title or note above or below the table."


@dataclass
class Table:
    features: Tensor
    labels: list[str]  # empty for data that has none
    columns: list[str]  # the features' names; "#0", "#1" and so on if the file has no header
    empty_rows: Sequence[int] = ()  # data rows, from 1, that had only separators, and were left out


def generated_table() -> Table:
    """Points in and around a ball, which no linear model can tell apart."""
    points = torch.randn(4000, 4, generator=torch.Generator().manual_seed(0))
    labels = ["inside" if radius < 1.83 else "outside" for radius in points.norm(dim=1).tolist()]
    return Table(points, labels, [f"#{number}" for number in range(4)])


def refuse(path: Path, problem: str) -> NoReturn:
    raise SystemExit(f"{path}: {problem}")


def read_table(path: Path, label: str | None, header: bool | None, columns: list[str] | None) -> Table:
    """`columns` are the training table's, when this one must match it. Its label column is then optional."""
    try:
        frame = read_npz(path, label) if path.suffix.lower() == ".npz" else read_csv(path, header)
    except UnicodeError:
        refuse(path, "this is not UTF-8 text. Save it as 'CSV UTF-8'.")
    except pd.errors.ParserError as error:
        refuse(path, f"rows differ in length ({str(error).split(': ')[-1].strip()}). {ONLY_THE_TABLE}")
    except (OSError, ValueError, csv.Error, zipfile.BadZipFile) as error:
        refuse(path, f"cannot be read as a table: {str(error).strip()}")
    if frame.empty:
        refuse(path, "there are no rows.")
    if columns is None and path.suffix.lower() == ".npz" and "label" not in frame:
        refuse(path, f"there are no labels. Save them as the array '{label or 'y'}'.")
    labels: list[str] = []
    if columns is None or frame.shape[1] > len(columns):
        name = frame.columns[-1] if path.suffix.lower() == ".npz" else label_column(path, frame, label, columns)
        labels = label_texts(frame.pop(name))
    if columns is None and (frame.shape[1] == 0 or "" in labels or len(set(labels)) > max(20, len(labels) // 2)):
        problem = f"data row {labels.index('') + 1} has no label" if "" in labels else "no features, or no classes"
        refuse(path, f"{problem}. Is '{name}' the label? If not, pass --label.")
    names = [f"#{n}" if re.fullmatch(r"#\d+", column) else column for n, column in enumerate(map(str, frame))]
    if columns is not None and names != columns:
        if sorted(names) == sorted(columns):
            frame, names = frame[columns], columns
        elif len(names) != len(columns) or "#0" not in (names[0], columns[0]):
            refuse(path, f"the columns are {names[:20]}, but the training table's are {columns[:20]}.")
    features = torch.from_numpy(np.stack([numbers(path, frame[c]) for c in frame], 1))
    return Table(features, labels, names, sorted(set(range(1, frame.index[-1] + 1)) - set(frame.index)))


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


def read_csv(path: Path, header: bool | None) -> pd.DataFrame:
    text = path.read_text(encoding="utf-8-sig")
    lines = [line for line in text[:1_000_000].splitlines() if line.strip(" \t,;|")][:20]
    # Commas come last: beside another separator, they are decimal marks.
    shapes = {mark: [len(row) for row in csv.reader(lines, delimiter=mark)] for mark in "\t;|,"}
    separator = next((mark for mark, widths in shapes.items() if min(widths, default=0) > 1), ",")
    start = text.index(lines[0]) if lines else 0
    frame = pd.read_csv(
        io.StringIO(text[start:]), sep=separator, header=None, dtype=str, na_filter=False, skipinitialspace=True
    ).fillna("")
    frame = frame.apply(lambda column: column.str.strip())
    frame = frame.loc[frame.ne("").any(axis=1), frame.ne("").any(axis=0)]
    if frame.empty:
        return frame
    first = list(frame.iloc[0])
    if header is None:
        header = has_header(path, first, frame.iloc[1:])
    if header and (len(set(first)) < len(first) or "" in first):
        refuse(path, "each column needs a name of its own. Save without a row index. " + ONLY_THE_TABLE)
    frame.columns = first if header else [f"#{number}" for number in range(len(first))]
    frame.index = frame.index - frame.index[0] + (not header)  # data rows count from 1
    frame = frame.iloc[int(header) :]
    if separator != ",":
        frame = frame.apply(lambda column: with_decimal_points(path, column))
    return frame


def has_header(path: Path, first: list[str], rest: pd.DataFrame) -> bool:
    """A header has words above columns of numbers."""
    numeric = [cell for cell, column in zip(first, rest, strict=True) if rest[column][:100].str.fullmatch(NUMBER).any()]
    words = [cell for cell in numeric or first if not NUMBER.fullmatch(cell)]
    counting = len(first) > 2 and first == [str(number) for number in range(len(first))]  # as pandas names columns
    # A first "label" that never comes again, among labels that all repeat, looks like a name above numbered columns.
    others = [rest[c] for cell, c in zip(first, rest, strict=True) if len(rest) and cell not in (*numeric, *rest[c])]
    stray = any(not NUMBER.fullmatch(column.iloc[0]) and column.duplicated(keep=False).all() for column in others)
    if len(rest) and (0 < len(words) < len(numeric) or (not words and (counting or stray))):
        refuse(path, f"is the first row, {first[:8]}, a header? Pass --header or --no-header.")
    return any(words)


def with_decimal_points(path: Path, column: pd.Series) -> pd.Series:
    commas = column[column.str.contains(",", regex=False)]
    if commas.empty or not commas.str.fullmatch(NUMBER).all():
        return column
    if column.str.contains(".", regex=False).any() or commas.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}").all():
        refuse(path, f"is {commas.iloc[0]} in column '{column.name}' a decimal or thousands? Use points for decimals.")
    return column.str.replace(",", ".")


def label_column(path: Path, frame: pd.DataFrame, label: str | None, columns: list[str] | None) -> Any:
    names = list(frame.columns)
    if label is None:
        extra = [name for name in names if name not in (columns or [])]
        return extra[-1]
    if label in names:
        return label
    if not re.fullmatch(r"-?\d+", label) or not -len(names) <= int(label) < len(names):
        refuse(path, f"there is no column '{label}' for --label. The columns are {names[:20]}.")
    return names[int(label)]


def label_texts(column: pd.Series) -> list[str]:
    return column.str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True).tolist()  # 3.0 is the class 3


def numbers(path: Path, column: pd.Series) -> np.ndarray:
    values = pd.to_numeric(column, errors="coerce").to_numpy(np.float32)
    bad = np.flatnonzero(~np.isfinite(values))
    if len(bad):
        cell = column.iloc[bad[0]]
        hint = " If that is the label, pass --label." if len(bad) == len(values) else ""
        refuse(path, f"data row {bad[0] + 1} has {cell!r} in column '{column.name}', where a number must be.{hint}")
    return values
