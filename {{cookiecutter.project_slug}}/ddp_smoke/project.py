"""Plain `make smoke`: the checks of this project's own task and train.py."""

from __future__ import annotations

import os
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from ddp_smoke import Failure, NotChecked, devices, halves, leaks, ranks, training
from ddp_smoke.launching import RANK_FOLDER, Lab, run_as_rank, run_program

CHECKS: list[Callable[[Lab], str]] = [
    training.unique_names,
    training.one_process,
    training.lazy_parameters,
    leaks.separate_splits,
    halves.batch_and_halves,
    devices.on_an_accelerator,
    training.plain_gradient,
    ranks.each_sample_once,
    ranks.same_result,
    ranks.resume,
    ranks.checkpoint,
    training.learning,
]


def report(check: Callable[[Lab], str], lab: Lab) -> bool:
    """Print the check's line, and return whether it found no fault."""
    title = check.__name__.replace("_", " ")
    try:
        verdict, text = "ok", check(lab)
    except NotChecked as reason:
        verdict, text = "skip", f"{title}: {reason}"
    except Failure as failure:
        verdict, text = "FAIL", f"{title}: {failure}"
    except (Exception, SystemExit):
        verdict, text = "FAIL", f"{title}: {traceback.format_exc().strip()}"
    print(f"{verdict:6}" + text.replace("\n", "\n      "), flush=True)
    return verdict != "FAIL"


def main(usage: str) -> None:
    torch.set_num_threads(1)  # the number of threads changes rounding
    if RANK_FOLDER in os.environ:
        return run_as_rank(Path(os.environ[RANK_FOLDER]))
    for name in [name for name in os.environ if re.match("SLURM_|OMPI_|PMI_|(LOCAL_)?RANK$|WORLD_SIZE$", name)]:
        del os.environ[name]  # inside a job too, this process is on its own
    if {"-h", "--help"} & set(sys.argv):
        return print(usage, run_program("train.py", [word for word in sys.argv[1:] if word != "--edited-gradient"]))
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="smoke-") as folder:
        tempfile.tempdir = os.environ["TMPDIR"] = folder  # torchrun and PyG leave files there
        try:
            lab = Lab(Path(folder), sys.argv[1:])
        except Failure as error:
            raise SystemExit(f"error: {error}\nsmoke: FAILED") from None
        passes = [report(check, lab) for check in CHECKS]
    for note in sorted(lab.notes):
        print(f"note  {note}", flush=True)
    if not all(passes):
        raise SystemExit("smoke: FAILED")
    print(f"smoke: PASSED in {time.monotonic() - started:.0f} s")
