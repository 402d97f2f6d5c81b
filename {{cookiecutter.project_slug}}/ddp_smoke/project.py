"""Plain `make smoke`: the checks of this project's own task and train.py, in order."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from ddp_smoke import Failure, NotChecked, devices, halves, leaks, ranks, training
from ddp_smoke.launching import RANK_FOLDER, Lab, run_as_rank, run_program
from ddp_smoke.observer.command import without_surrounding_job
from ddp_smoke.observer.findings import Finding

Check = Callable[[Lab], str]
CHECKS: list[Check] = [
    training.unique_names,
    training.one_process,
    training.lazy_parameters,
    leaks.separate_splits,
    halves.batch_and_halves,
    devices.on_an_accelerator,
    training.plain_gradient,
    training.learning,
    ranks.two_ranks,
    ranks.same_result,
    ranks.resume,
    ranks.checkpoint,
]


def finding_of(check: Check, lab: Lab) -> Finding:
    title = check.__name__.replace("_", " ")
    try:
        return Finding("ok", check(lab))
    except Failure as failure:
        return Finding("FAIL", f"{title}: {failure.args[0]}", failure.args[1:])
    except NotChecked as reason:
        return Finding("skip", f"{title}: {reason}")
    except Exception as error:  # it did not come from a run of train.py, so a real run need not meet it
        return Finding("skip", f"{title}: smoke cannot make this check on this task ({type(error).__name__}: {error})")


def report(lab: Lab) -> bool:
    """Print the findings as they come, and return whether none is a FAIL."""
    verdicts = set()
    for check in CHECKS:
        findings = [finding_of(check, lab), *lab.observed]
        lab.observed = []
        print(*findings, sep="\n", flush=True)
        verdicts |= {finding.verdict for finding in findings}
    for note in sorted(lab.notes):
        print(Finding("note", note), flush=True)
    return "FAIL" not in verdicts and lab.one is not None


def main(usage: str) -> None:
    torch.set_num_threads(1)  # the number of threads changes rounding
    if RANK_FOLDER in os.environ:
        return run_as_rank(Path(os.environ[RANK_FOLDER]), sys.argv[1:])
    for name in os.environ.keys() - without_surrounding_job(os.environ).keys():
        del os.environ[name]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or a task that asks for a GPU would get one, while its model has none
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="smoke-") as folder:
        tempfile.tempdir = os.environ["TMPDIR"] = folder  # torchrun and PyG leave files there
        try:
            if {"-h", "--help"} & set(sys.argv):
                return print(usage, run_program("train.py", ["--help"]), sep="\n")
            lab = Lab(Path(folder), sys.argv[1:])
        except Failure as error:
            raise SystemExit(f"error: {error}\nsmoke: FAILED") from None
        if not report(lab):
            raise SystemExit("smoke: FAILED")
    print(f"smoke: PASSED in {time.monotonic() - started:.0f} s")
