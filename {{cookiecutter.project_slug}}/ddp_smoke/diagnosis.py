"""Why runs differ: repeat things in this process, and see which do not repeat. No guess is better than a wrong one."""

from __future__ import annotations

import copy
import inspect
import re
import time
from typing import Any

from torch import nn

from ddp_smoke.launching import Lab
from ddp_smoke.tensors import identity, leaving_no_trace, reseed
from ddp_smoke.wrapping import WRAPPED, SlicedTask

GLOBAL_GENERATORS = "Draw from torch's, random's or numpy.random's own functions, which train.py seeds."


def first_batch(sliced: SlicedTask) -> Any:
    reseed(0)
    split = sliced.splits["train"]
    return split.batch_of(list(split.some_samples(sliced.small.batch_size)))


def loose_state(model: nn.Module) -> dict[str, int]:
    """The modules' attributes that no checkpoint holds."""
    standard = vars(nn.Module())
    saved = model.state_dict().keys()
    state: dict[str, int] = {}
    for prefix, module in model.named_modules():
        values = {name: value for name, value in vars(module).items() if name not in standard}
        values |= dict(module.named_buffers(recurse=False))
        state |= {f"{prefix}.{name}".lstrip("."): identity(value) for name, value in values.items()}
    return {name: value for name, value in state.items() if name not in saved}


def likely_cause(lab: Lab, failure: str) -> str:
    again = lab.traced(f"again-{time.monotonic_ns()}", max_steps=1)  # for its data, as a second run loads it
    with lab.opened() as tracer:
        model, earlier_batch = tracer.model, identity(first_batch(again))
        batches = [first_batch(tracer) for _ in range(2)]
        before, outputs = loose_state(model), []
        for _ in range(2):
            with leaving_no_trace(model):
                reseed(0)
                outputs.append(identity(tracer.call("step", model, copy.deepcopy(tracer.first_batches["train"]))))
                loose = [name for name, value in loose_state(model).items() if before.get(name) != value]
    has_own_file = lab.real.task is not None  # train.py itself rightly speaks of ranks
    parts = [tracer.task] if has_own_file else [getattr(tracer.task, name) for name in WRAPPED if tracer.has(name)]
    source = "".join(map(inspect.getsource, parts))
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
        f"state outside the state dict ({', '.join(loose[:5])}). Use context.step, or make it a buffer.": bool(loose),
        "layers built in the order of a set, which differs between processes. Use sorted().": (
            bool(re.search(r"tensor \d+: .* on rank 0", failure))
        ),
    }
    return next((cause for cause, was_seen in findings.items() if was_seen), "")
