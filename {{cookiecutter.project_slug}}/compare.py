"""List runs side by side: the settings in which they differ, and the scores of their best weights.

    python compare.py [FOLDER ...] [--plot FILE]

Finished runs that differ only in their seed or fold share a line, which gives the mean and the standard deviation.
A run that crashed, was stopped or is still going has a line of its own.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

import yaml

Row = dict[str, Any]
REPEATS = ("seed", "fold")
NO_EFFECT: tuple[str, ...] = ("out_dir", "config", "device", "workers", "timeout", "max_hours", "accept_changes")
NO_EFFECT += ("keep", "log_every", "checkpoint_every", "checkpoint_seconds", "save_trained_only", "pack_gb")


class Run(NamedTuple):
    settings: Row
    scores: dict[str, float]  # of its best weights
    remark: str  # empty if it is finished
    rows: list[Row]  # of its log, without the test scores


def read_run(folder: Path) -> Run:
    settings, log = yaml.safe_load((folder / "config.yaml").read_bytes()), folder / "metrics.jsonl"
    lines = log.read_bytes().splitlines(keepends=True) if log.exists() else []
    rows = [json.loads(line) for line in lines if line.endswith(b"\n")]  # a running job may be writing the last
    test = rows.pop() if rows and "epoch" not in rows[-1] else {}
    best_by = settings["best_by"]
    if not settings["best_mode"]:  # older runs left it open
        settings["best_mode"] = "min" if best_by.endswith("loss") else "max"
    pick = min if settings["best_mode"] == "min" else max
    validated = [row for row in rows if any(name.startswith("val") for name in row)] or rows
    scored = [row for row in validated if row.get(best_by) is not None]
    best = pick(scored, key=lambda row: row[best_by]) if scored else {}
    scores = {name: x for name, x in (best | test).items() if name.startswith(("val", "test", best_by))}

    last = rows[-1] if rows else {"step": 0, "epoch": 0}
    has_all_steps = last["step"] >= (settings["max_steps"] or math.inf)
    has_all_epochs = not has_all_steps and last["epoch"] >= settings["epochs"] and ends_epoch(folder, settings, last)
    stopped_early = sum(row["step"] > best["step"] for row in scored) >= (settings["patience"] or math.inf)
    if settings["max_steps"] and not has_all_epochs:  # then they may only follow from the size of the fold
        settings["epochs"] = None
    remark = "" if has_all_steps or has_all_epochs or stopped_early else f"unfinished: {folder}"
    return Run(settings, {name: x for name, x in scores.items() if isinstance(x, float)}, remark, rows)


def ends_epoch(folder: Path, settings: Row, row: Row) -> bool:
    """The log cannot tell, if it has rows within epochs too."""
    if all(row["step"] % (settings.get(name) or math.inf) for name in ("log_every", "validate_every_steps")):
        return True
    import torch

    from ddp_extras.old_formats import upgraded

    progress = upgraded(torch.load(folder / "last.pt", "cpu", weights_only=True, mmap=True))["progress"]
    return progress["step"] == row["step"] and progress["step_in_epoch"] == 0


def differing_settings(runs: list[Run]) -> list[str]:
    def count(names: list[str]) -> int:
        return len({tuple(str(run.settings.get(name)) for name in (*names, *REPEATS)) for run in runs})

    names = dict.fromkeys(name for run in runs for name in run.settings if name not in REPEATS + NO_EFFECT)
    values = {name: {str(run.settings[name]) for run in runs if name in run.settings} for name in names}
    # The micro-batch size follows the number of ranks, and older runs lack newer settings.
    # These count only where nothing else tells two runs apart.
    sure = [name for name in names if len(values[name]) > 1 and name != "micro_batch_size"]
    return [name for name in names if name in sure or count([*sure, name]) > count(sure)]


def summary(values: list[float], runs: int) -> str:
    if not values:
        return "-"
    text = f"{mean(values):.4g} ± {stdev(values):.2g}" if len(values) > 1 else f"{values[0]:.4g}"
    return text if len(values) == runs else f"{text} (of {len(values)})"


def label_of(names: list[str], values: tuple[str, ...], remark: str) -> str:
    settings = [f"{name}={value}" for name, value in zip(names, values, strict=True)]
    return ", ".join(filter(None, [*settings, remark])) or "finished runs"


def plot(groups: dict[str, list[Run]], file: Path) -> None:
    """One panel for each metric, one curve for each run, and one colour for each line of the table."""
    from matplotlib.figure import Figure

    runs = [run for group in groups.values() for run in group]
    logged = {name for run in runs for row in run.rows for name in row}
    wanted = {name for name in logged if name.endswith("/loss")} | {run.settings["best_by"] for run in runs}
    names = sorted(wanted & logged, key=lambda name: (not name.endswith("/loss"), name))
    if not names:
        raise SystemExit("There is nothing to plot: no run has logged a loss yet.")
    figure, legend = Figure(figsize=(max(6, 3.2 * len(names)), 3 + len(groups) / 5), layout="constrained"), {}
    for name, panel in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        panel.set(title=name, xlabel="step")
        for number, (label, group) in enumerate(groups.items()):
            style: Row = {"color": f"C{number}", "linestyle": ("-", "--", ":")[number // 10 % 3], "marker": "."}
            for run in group:
                rows = [row for row in run.rows if row.get(name) is not None]
                (legend[label],) = panel.plot([row["step"] for row in rows], [row[name] for row in rows], **style)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", frameon=False)
    try:
        figure.savefig(file)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot write {file}: {error}") from None


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, default=[Path("runs")], help="where the runs are (runs/)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also plot the curves, as .png, .svg or .pdf")
    arguments = parser.parse_args()
    if arguments.plot and not arguments.plot.suffix:
        parser.error("--plot needs a file name with its format, such as curves.png")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install matplotlib")
    return arguments


def main() -> None:
    arguments = read_arguments()
    given = arguments.folders
    folders = {file.parent for folder in given for name in ("metrics.jsonl", "last.pt") for file in folder.rglob(name)}
    if not folders:
        raise SystemExit(f"No run is in {', '.join(map(str, given))}.\n{__doc__}")
    runs = []
    for folder in sorted(folders):
        try:
            runs.append(read_run(folder))
        except (OSError, RuntimeError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
            print(f"Left out {folder}, which cannot be read: {type(error).__name__}: {error}", file=sys.stderr)
    differing, groups = differing_settings(runs), defaultdict(list)
    for run in runs:
        groups[tuple(str(run.settings.get(name, "-")) for name in differing), run.remark].append(run)
    columns = sorted({name for run in runs for name in run.scores}, key=lambda name: (name.startswith("test"), name))
    table = [[*differing, "runs", *columns, ""]]
    for (values, remark), group in groups.items():
        cells = [summary([run.scores[name] for run in group if name in run.scores], len(group)) for name in columns]
        table.append([*values, str(len(group)), *cells, remark])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    if arguments.plot:
        plot({label_of(differing, *key): group for key, group in groups.items()}, arguments.plot)


if __name__ == "__main__":
    main()
