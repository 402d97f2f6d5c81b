"""A CSV file as people save it, read as text. What is unclear is refused, never guessed at."""

from __future__ import annotations

import csv
import io
import re
from pathlib import Path
from typing import NoReturn

import pandas as pd

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
ONLY_THE_TABLE = "Remove any title or note above or below the table."


def refuse(path: Path, problem: str) -> NoReturn:
    raise SystemExit(f"{path}: {problem}")


def read_csv(path: Path, header: bool | None) -> tuple[pd.DataFrame, str]:
    """The cells, with the data rows numbered from 1, and the separator."""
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
        return frame, separator
    first = list(frame.iloc[0])
    if header is None:
        header = has_header(path, first, frame.iloc[1:])
    if header and (len(set(first)) < len(first) or "" in first):
        refuse(path, "each column needs a name of its own. Save without a row index. " + ONLY_THE_TABLE)
    frame.columns = first if header else [f"#{number}" for number in range(len(first))]
    frame.index = frame.index - frame.index[0] + (not header)  # data rows count from 1
    return frame.iloc[int(header) :], separator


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


def with_decimal_points(path: Path, frame: pd.DataFrame) -> pd.DataFrame:
    """For a file whose separator is no comma. Its numbers may have decimal commas, and then points mark thousands."""
    has_commas = frame.apply(lambda column: column.str.fullmatch(r"[+-]?\d*,\d+([eE][+-]?\d+)?").any())
    has_points = frame.apply(lambda column: column.str.contains(".", regex=False).any())
    may_be_thousands = frame.apply(lambda column: all_may_be_thousands(column, "."))
    points_are_decimal = (has_points & ~may_be_thousands).any() and not has_commas.any()
    for name in frame.columns[has_commas | may_be_thousands]:
        column, mark = frame[name], "," if has_commas[name] else "."
        if mark == ",":
            is_unclear = has_points[name] or all_may_be_thousands(column, ",")
        else:  # 1.723 beside 0,5 or beside 950
            is_unclear = has_commas.any() or (not points_are_decimal and column.str.fullmatch(r"-?\d+").any())
        if is_unclear:
            mark = "." if has_points[name] else ","
            refuse(
                path,
                f"is {column[column.str.contains(mark, regex=False)].iloc[0]} in column '{name}' a decimal or "
                "thousands? Save with no thousands separators, points for decimals, and commas between the columns.",
            )
    return frame.apply(lambda column: column.str.replace(",", ".") if has_commas[column.name] else column)


def all_may_be_thousands(column: pd.Series, mark: str) -> bool:
    marked = column[column.str.contains(mark, regex=False)]
    return len(marked) > 0 and bool(marked.str.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+").all())
