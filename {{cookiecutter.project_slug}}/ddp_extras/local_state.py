"""Signs that a result depends on how a batch is split, which a run can see at little cost. Smoke looks harder."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from ddp_extras import UserError
from ddp_extras.buffers import are_equal, saved_buffers
from ddp_extras.gathering import tensors_in
from ddp_extras.notices import listed, say
from ddp_extras.streams import is_stream
from ddp_extras.workers import leaves


def unshared_state(model: nn.Module) -> dict[str, str]:
    """A checksum for each tensor that is a plain attribute or a buffer with persistent=False."""
    found = {f"{path}.{name}".lstrip("."): x for path, part in model.named_modules() for name, x in vars(part).items()}
    saved = saved_buffers(model)
    found |= {name: buffer for name, buffer in model.named_buffers() if name not in saved}
    tensors = {name: x for name, x in found.items() if torch.is_tensor(x) and not x.requires_grad and x.numel()}
    return {name: str(torch.atleast_1d(x)[:1000].sum()) for name, x in tensors.items() if x.layout is torch.strided}


def name_changed_state(model: nn.Module, at_start: dict[str, str]) -> None:
    now = unshared_state(model) if at_start else {}
    if names := [name for name in at_start if now.get(name, at_start[name]) != at_start[name]]:
        say(
            f"Training changes a tensor that ranks do not share: {listed(names)}. Unless it is only a cache, "
            "make it a persistent buffer, and update it in after_step(model, outputs, context)."
        )
        at_start.clear()  # once is enough


def generator_notices(train: Any) -> Iterator[str]:
    """Each fetch seeds the global generators, so one that gives other values when repeated uses another."""
    if is_stream(train.dataset) or len(train) == 1 or not (micro := next(train.preview(2, 2), None)):
        return
    reader = copy.copy(train)
    reader.workers = 0 if train.in_memory else min(1, train.workers)
    first, again = (leaves(each.batch) for (each,) in reader.load([[micro._replace(batch=None)]] * 2))
    pairs = [pair for pair in zip(first, again, strict=False) if all(map(torch.is_tensor, pair))]
    if not all(are_equal(*pair) for pair in pairs):
        yield (
            "The train data has a random generator or other state of its own. Ranks and workers repeat each other's "
            "numbers, and a resume starts them anew. Use the global generators of torch, random or numpy.random."
        )


def refuse_pooled_count(objective: Any) -> None:
    """Detection losses divide by all ranks' mean count. Weighed by this rank's "count", they would be wrong."""
    outputs_of, passes = objective.outputs, count()

    def watched_outputs(micro: Any, context: Any) -> Any:
        if next(passes):  # only the first is watched
            return outputs_of(micro, context)
        with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            outputs = outputs_of(micro, context)
        has_pooled_number = any(x.numel() == 1 for call in spy.call_args_list for x in tensors_in(call))
        if has_pooled_number and "count" in outputs and getattr(outputs.get("loss"), "ndim", None) == 0:
            raise UserError(
                'step adds up a number over the ranks, and returns a "count". If the loss is divided by that number, '
                "it is normalised twice. Call the criterion inside `with ddp_extras.gathering.as_one_process():`. "
                "If the number serves something else, pass --allow-local."
            )
        return outputs

    objective.outputs = watched_outputs
