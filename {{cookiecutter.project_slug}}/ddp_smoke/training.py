"""Checks in one process, through the real loop: that it trains, that its gradient is autograd's, and that it learns."""

from __future__ import annotations

import ast
import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from ddp_smoke import Failure, NotChecked
from ddp_smoke.launching import Lab
from ddp_smoke.probes import GradientProbe, LearningProbe, Tracer
from ddp_smoke.settings import PROJECT
from ddp_smoke.traces import Stage


def listed(names: list[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def unique_names(lab: Lab) -> str:
    """Of two functions with one name, the later silently replaces the earlier."""
    statements = ast.parse((PROJECT / "train.py").read_bytes()).body
    names = Counter(node.name for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef))
    names.update(t.id for node in statements for t in getattr(node, "targets", []) if isinstance(t, ast.Name))
    if twice := [name for name, count in names.items() if count > 1]:
        raise Failure(f"train.py defines {listed(twice)} twice, and the later replaces the earlier. Rename yours.")
    return "train.py defines no name twice"


def one_process(lab: Lab) -> str:
    tracer = lab.traced("one")
    if tracer.buffers_move and not (lab.real.allow_local or lab.real.deterministic):
        with suppress(Failure):  # it refuses buffers that learn from the samples
            tracer = lab.traced("one-rewound", deterministic=True)  # there, all of a step's passes find equal buffers
    lab.one, lab.small, lab.rows = tracer, tracer.small, tracer.rows
    tracer.model.zero_grad()
    logged = {what.split()[-1] for _, stage, what in tracer.trace if stage == Stage.SCORE}
    if logged and lab.real.best_by.startswith("val/") and lab.real.best_by not in logged:
        lab.notes.add(f"--best-by {lab.real.best_by} is not among the scores on this slice: {listed(sorted(logged))}")
    loss = "a batch_loss" if tracer.has("batch_loss") else f"a loss per item (shape {list(loss_shape(tracer, lab))})"
    return f"one process trains{' and validates' if logged else ''}, with {loss}"


def loss_shape(tracer: Tracer, lab: Lab) -> tuple[int, ...]:
    if not tracer.loss_shapes:
        raise NotChecked("the loop does not call the task's step")
    sizes = sorted({size for size, _ in tracer.loss_shapes})
    shapes = sorted({shape for _, shape in tracer.loss_shapes})
    if len(sizes) > 1 and len(shapes) == 1 and math.prod(shapes[0]) == 1 and not tracer.is_weighted:
        raise Failure(
            f"the loss has shape {list(shapes[0])} for {sizes[0]} samples and for {sizes[-1]}, so the result depends "
            'on the ranks.\nLikely cause: a mean or sum in step. Return one loss per item, with reduction="none".'
        )
    if len(sizes) > 1 and all(shape[:2] == (size, size) for size, shape in tracer.loss_shapes):
        lab.notes.add("the loss is n by n for n samples. Was a column [n, 1] broadcast against a row [n]?")
    return shapes[0]


def lazy_parameters(lab: Lab) -> str:
    tracer = lab.trained()
    unreached = lab.checkpoint("one")["unreached"]
    gradients = {
        what.split()[-1] for (_, stage, what), g in tracer.trace.items() if stage == Stage.GRADIENT and g.any()
    }
    idle = [name for name, weight in tracer.model.named_parameters() if weight.requires_grad and name not in gradients]
    for names, text in ((unreached, "never reached, so frozen"), (idle, "no gradient on this slice")):
        if names:
            lab.notes.add(f"{text}: {listed(names)}")
    return f"{len(tracer.lazy) - len(unreached)} of {len(tracer.lazy)} lazy tensors are materialised"


def plain_gradient(lab: Lab) -> str:
    lab.trained()
    if lab.has_edited_gradient:
        raise NotChecked("--edited-gradient was given")
    probe = GradientProbe(lab.real, replace(lab.small, clip_norm=None, epochs=1))
    lab.train("gradient", probe)
    product, expected_squares, difference_squares = probe.sums.tolist()
    probe.expected, probe.outputs = {}, {}
    if not expected_squares:
        raise NotChecked("the loss's gradient is zero")
    error = math.sqrt(difference_squares / expected_squares)
    if not error < 1e-3:
        raise Failure(
            f"the optimizer gets {product / expected_squares:.3g} times the gradient of the batch's mean loss, and "
            f"is off by {error:.1%}.\nLook at the edits to train.py. If this is meant, pass --edited-gradient."
        )
    return "the optimizer gets the gradient that plain autograd gives, before any clipping"


def learning(lab: Lab) -> str:
    lab.trained()
    probe = LearningProbe(lab.real, replace(lab.small, epochs=20, max_steps=20, shuffle=False, schedule="constant"))
    lab.train("learning", probe)
    sums = [[sum(column) for column in zip(*parts.values(), strict=True)] for parts in probe.losses.values()]
    losses = [total / count for total, count in sums if count]
    if len(losses) < 2:
        raise NotChecked("the first batch has no item")
    if min(losses) < losses[0]:
        return f"through the real loop, the loss on one batch falls from {losses[0]:.3g} to {min(losses):.3g}"
    if probe.has_other_objective and max(losses) > losses[0]:
        raise NotChecked("the loop trains another objective too, against which this loss rises, as in a GAN")
    if probe.has("build_scheduler") and 0 < probe.largest_rate < lab.small.lr / 100:
        raise NotChecked(f"the task's schedule keeps the rate below {probe.largest_rate:.1g} for its first steps")
    cause = (
        "a detached loss, an argmax before it, or a loop that does not step" if probe.largest_rate else "a rate of 0"
    )
    raise Failure(f"{len(losses)} steps on one batch left the loss at {losses[0]:.4g}.\nLikely cause: {cause}.")
