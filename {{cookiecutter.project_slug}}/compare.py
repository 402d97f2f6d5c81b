"""List runs side by side: the settings in which they differ, and the scores of their best weights.

    python compare.py [FOLDER ...]      all in runs/, if none is named

Runs that differ only in their seed or fold share a line, which gives the mean and the standard deviation.
"""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import yaml

REPEATS = ("seed", "fold")
NO_EFFECT: tuple[str, ...] = ("out_dir", "config", "device", "workers", "timeout", "max_hours")
NO_EFFECT += ("keep", "log_every", "checkpoint_every", "checkpoint_seconds")


def read_run(folder: Path) -> tuple[dict[str, Any], dict[str, float]]:
    """Its settings, and the validation and test scores of its best weights."""
    settings = yaml.safe_load((folder / "config.yaml").read_bytes())
    lines = (folder / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    rows = [json.loads(line) for line in lines if line.endswith(b"\n")]  # a running job may be writing the last
    best_by = settings["best_by"]
    if not settings["best_mode"]:  # older runs left it open
        settings["best_mode"] = "min" if best_by.endswith("loss") else "max"
    pick = min if settings["best_mode"] == "min" else max
    scored = [row for row in rows if row.get(best_by) is not None]
    best = pick(scored, key=lambda row: row[best_by]) if scored else {}
    test = rows[-1] if rows and "epoch" not in rows[-1] else {}
    wanted = ("val/", "test/", best_by)
    scores = {name: value for name, value in (best | test).items() if name.startswith(wanted)}
    return settings, {name: value for name, value in scores.items() if isinstance(value, float)}


def summary(values: list[float]) -> str:
    if not values:
        return "-"
    return f"{mean(values):.4g} ± {stdev(values):.2g}" if len(values) > 1 else f"{values[0]:.4g}"


def main() -> None:
    given = [Path(word) for word in sys.argv[1:]] or [Path("runs")]
    folders = sorted({log.parent for folder in given for log in folder.rglob("metrics.jsonl")})
    if not folders:
        raise SystemExit(f"No run is in {', '.join(map(str, given))}.\n{__doc__}")
    runs = []
    for folder in folders:
        try:
            runs.append(read_run(folder))
        except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
            print(f"Left out {folder}, which cannot be read: {error!r}", file=sys.stderr)
    names = dict.fromkeys(name for settings, _ in runs for name in settings if name not in REPEATS + NO_EFFECT)
    differing = [name for name in names if len({str(settings[name]) for settings, _ in runs if name in settings}) > 1]
    groups = defaultdict(list)
    for settings, scores in runs:
        groups[tuple(str(settings.get(name, "-")) for name in differing)].append(scores)
    columns = sorted({name for _, scores in runs for name in scores}, key=lambda name: (name.startswith("test/"), name))
    table = [[*differing, "runs", *columns]]
    for values, group in groups.items():
        cells = [summary([scores[name] for scores in group if name in scores]) for name in columns]
        table.append([*values, str(len(group)), *cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


if __name__ == "__main__":
    main()
