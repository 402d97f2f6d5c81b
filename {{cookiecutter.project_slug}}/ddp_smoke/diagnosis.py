"""Why runs differ: repeat things in this process, and see which do not repeat. No guess is better than a wrong one."""

from __future__ import annotations

import inspect
import re
from dataclasses import replace
from typing import Any

from torch import nn

from ddp_smoke.launching import Lab
from ddp_smoke.probes import Probe
from ddp_smoke.tensors import attributes_of, copied, identity, leaving_no_trace
from train import TASK_FUNCTIONS, seed_everything

GLOBAL_GENERATORS = "Use the global generators of torch, random or numpy.random, which train.py seeds."


def first_batches(lab: Lab, options: Any) -> list[int]:
    """Load the data anew, and make its first batch twice."""
    probe, found = lab.probe(Probe), []
    seed_everything(0)
    probe.load_data(options)
    for _ in range(2):
        seed_everything(0)
        split = probe.splits["train"]
        found.append(identity(split.batch_of(list(split.some_samples(lab.small.batch_size)))))
    return found


def loose_state(model: nn.Module) -> dict[str, int]:
    found, saved = attributes_of(model) | dict(model.named_buffers()), model.state_dict().keys()
    return {name: identity(value) for name, value in found.items() if name not in saved}


def likely_cause(lab: Lab, failure: str) -> str:
    with lab.opened() as tracer:
        first, samples = tracer.first_batches["train"]
        model, context = tracer.model, replace(tracer.context, samples=samples)
        (batch, repeated), (reloaded, _) = (first_batches(lab, context.options) for _ in range(2))
        before, outputs = loose_state(model), []
        for _ in range(2):
            with leaving_no_trace(model):
                seed_everything(0)
                outputs.append(identity(tracer.task.step(model, copied(first), context=context)))
                loose = [name for name, value in loose_state(model).items() if before.get(name) != value]
    module = tracer.task.module  # if that is train.py, the rest of it rightly speaks of ranks
    parts = [module] if lab.real.task else [getattr(module, name) for name in TASK_FUNCTIONS if vars(tracer.task)[name]]
    source = "".join(map(inspect.getsource, parts))
    rank_word = re.search(r"get_rank|get_world_size|\b(LOCAL_)?RANK\b|WORLD_SIZE", source)
    findings = {
        f"the dataset or collate function uses a generator of its own. {GLOBAL_GENERATORS}": batch != repeated,
        "load_data makes its data or split with an unseeded generator. Give it a fixed seed.": batch != reloaded,
        f"the task depends on the rank ({rank_word and rank_word[0]}). train.py shares out the work.": bool(rank_word),
        f"step or the model uses a generator of its own, or counts its calls in a global. {GLOBAL_GENERATORS}": (
            outputs[0] != outputs[1]
        ),
        f"state outside the state dict ({', '.join(loose[:5])}). Use context.step, or make it a buffer.": bool(loose),
        "layers built in the order of a set, which differs between processes. Use sorted().": (
            bool(re.search(r"tensor \d+: .* on rank 0", failure))
        ),
    }
    return next((cause for cause, was_seen in findings.items() if was_seen), "")
