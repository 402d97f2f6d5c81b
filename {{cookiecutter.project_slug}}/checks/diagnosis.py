"""Why runs differ: repeat things in this process, and see which do not repeat. No guess is better than a wrong one."""

from __future__ import annotations

import copy
import re
from typing import Any

from torch import nn

from checks.launching import Lab
from checks.traces import identity
from engine.base.errors import listed
from engine.base.private import is_saved_buffer
from engine.base.seeds import reseed
from engine.batches.loaders import spread_micro_batches
from engine.model.modes import leaving_no_trace
from engine.run.run import Run

GLOBAL_GENERATORS = "Draw from torch's, random's or numpy.random's own functions, which train.py seeds."


def first_batch(run: Run) -> Any:
    return next(iter(spread_micro_batches(run.data.splits["train"], run.config))).batch


def loose_state(model: nn.Module) -> dict[str, int]:
    """The modules' attributes that no checkpoint holds."""
    standard = vars(nn.Module())
    state: dict[str, int] = {}
    for prefix, module in model.named_modules():
        values = {name: value for name, value in vars(module).items() if name not in standard}
        values |= {name: b for name, b in module.named_buffers(recurse=False) if not is_saved_buffer(module, name)}
        state |= {f"{prefix}.{name}".lstrip("."): identity(value) for name, value in values.items()}
    return state


def likely_cause(lab: Lab, failure: str) -> str:
    with lab.opened() as (run, _, _):
        earlier_batch = identity(first_batch(run))
    with lab.opened() as (run, model, _):
        batches = [first_batch(run) for _ in range(2)]
        before, outputs = loose_state(model), []
        for _ in range(2):
            with leaving_no_trace(model):
                reseed("repeat")
                outputs.append(identity(run.task.step(model, copy.deepcopy(batches[0]))))
                loose = [name for name, value in loose_state(model).items() if before.get(name) != value]
    source = lab.real.task.read_text(errors="replace") if lab.real.task else ""
    rank_word = re.search(r"get_rank|get_world_size|\b(LOCAL_)?RANK\b|WORLD_SIZE", source)
    findings = {
        f"the dataset or collate function draws from a private generator. {GLOBAL_GENERATORS}": (
            identity(batches[0]) != identity(batches[1])
        ),
        "load_data makes its data or split with an unseeded generator. Give it a fixed seed.": (
            identity(batches[0]) != earlier_batch
        ),
        f"the task depends on the rank ({rank_word and rank_word[0]}). train.py shares out the work.": bool(rank_word),
        f"step or the model draws from a private generator, or counts its calls in a global. {GLOBAL_GENERATORS}": (
            outputs[0] != outputs[1]
        ),
        f"state outside the state dict ({listed(loose)}). Use context.step, or make it a buffer.": bool(loose),
        "layers built in the order of a set, which differs between processes. Use sorted().": (
            "disagree on the model" in failure
        ),
    }
    return next((cause for cause, was_seen in findings.items() if was_seen), "")
