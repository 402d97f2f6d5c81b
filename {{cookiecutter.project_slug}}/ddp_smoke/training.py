"""Checks in one process, through the real loop: that it trains, that its gradient is autograd's, and that it learns."""

from __future__ import annotations

import ast
import math
import shutil
from collections import Counter
from contextlib import suppress

import torch

from ddp_extras.notices import listed
from ddp_smoke import Failure, NotChecked
from ddp_smoke.launching import Lab
from ddp_smoke.probes import GradientProbe, LearningProbe, Tracer
from ddp_smoke.settings import PROJECT
from ddp_smoke.traces import Stage

# The gradient check multiplies the loss. Beside a huge one, noise or a penalty that the loop adds vanishes, and a tiny
# one is never clipped.
LOSS_SCALES = (2.0**20, 2.0**-20)
LARGEST_BATCH = 1024  # that is tried on the CPU


def unique_names(lab: Lab) -> str:
    """Of two functions with one name, the later silently replaces the earlier."""
    statements = ast.parse((PROJECT / "train.py").read_bytes()).body
    names = Counter(node.name for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef))
    names.update(t.id for node in statements for t in getattr(node, "targets", []) if isinstance(t, ast.Name))
    if twice := [name for name, count in names.items() if count > 1]:
        raise Failure(f"train.py defines {listed(twice)} twice, and the later replaces the earlier. Rename yours.")
    return "train.py defines no name twice"


def first_run(lab: Lab) -> Tracer:
    try:
        return lab.traced("one")
    except Failure:
        sees_whole_batch = lab.task.batch_loss or lab.task.after_step or lab.task.sample_order
        if not sees_whole_batch or not lab.small.batch_size < (size := lab.real.batch_size) <= LARGEST_BATCH:
            raise
    shutil.rmtree(lab.folder / "one")
    return lab.traced("one", batch_size=size, micro_batch_size=(size + 1) // 2)  # the task may count on that size


def one_process(lab: Lab) -> str:
    tracer = first_run(lab)
    lab.small, lab.rows = tracer.small, tracer.rows
    if tracer.buffers_move and not (lab.real.allow_local or lab.real.deterministic):
        with suppress(Failure):  # it refuses buffers that learn from the samples
            tracer = lab.traced("rewound", deterministic=True)  # there, all of a step's passes find equal buffers
            shutil.copytree(lab.folder / "rewound", lab.folder / "one", dirs_exist_ok=True)
    lab.one, lab.small = tracer, tracer.small
    tracer.model.zero_grad()
    logged = sorted({what.split()[-1] for _, stage, what in tracer.trace if stage == Stage.SCORE})
    if logged and lab.real.best_by.startswith("val") and lab.real.best_by not in logged:
        lab.notes.add(f"--best-by {lab.real.best_by} is not among the scores on this slice: {listed(logged, 20)}")
    loss = "a batch_loss" if lab.task.batch_loss else f"a loss per item (shape {list(loss_shape(tracer, lab))})"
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
    unreached = torch.load(lab.folder / "one" / "last.pt", weights_only=True, mmap=True)["unreached"]
    gradients = {
        what.split()[-1] for (_, stage, what), g in tracer.trace.items() if stage == Stage.GRADIENT and g.any()
    }
    idle = [name for name, weight in tracer.model.named_parameters() if weight.requires_grad and name not in gradients]
    for names, text in ((unreached, "never reached, so frozen"), (idle, "no gradient on this slice")):
        if names:
            lab.notes.add(f"{text}: {listed(names, 20)}")
    return f"{len(tracer.lazy) - len(unreached)} of {len(tracer.lazy)} lazy tensors are materialised"


def compare_gradients(lab: Lab, scale: float) -> tuple[float, float]:
    """How many times autograd's gradient the optimizer gets, and the relative error."""
    probe = lab.probe(GradientProbe, clip_norm=None, epochs=1)
    probe.scale = scale
    try:
        lab.train(f"gradient-{scale}", probe)
    except Failure as error:
        raise NotChecked(f"the run fails with the loss multiplied by {scale:.0e}: {error}") from None
    probe.start_again()  # it holds the gradients
    product, expected_squares, difference_squares = (torch.zeros(3, dtype=torch.float64) + probe.sums).tolist()
    if not expected_squares:
        raise NotChecked("no optimizer gets a gradient of the loss")
    return product / expected_squares, math.sqrt(difference_squares / expected_squares)


def plain_gradient(lab: Lab) -> str:
    is_coarse = lab.trained().has_half_precision
    if lab.has_edited_gradient:
        raise NotChecked("--edited-gradient was given")
    for scale in [1.0] if is_coarse else LOSS_SCALES:
        ratio, error = compare_gradients(lab, scale)
        if error < (0.05 if is_coarse else 1e-3):
            return "the optimizer gets the gradient that plain autograd gives, before any clipping"
        if math.isclose(ratio, compare_gradients(lab, 4 * scale)[0], rel_tol=1e-3):  # so it holds for a real loss too
            raise Failure(
                f"the optimizer gets {ratio:.3g} times the gradient of the batch's mean loss, and is off by "
                f"{error:.1%}.\nLook at the edits to train.py. If this is meant, pass --edited-gradient."
            )
    raise NotChecked("the loop changes the gradient according to its size, as normalising does")


def learning(lab: Lab) -> str:
    lab.trained()
    length = {"epochs": 20, "max_steps": 20, "validate_every": 20, "checkpoint_every": None, "keep": 0}
    probe = lab.probe(LearningProbe, **length, schedule="constant", micro_batch_size=lab.small.batch_size)
    try:
        lab.train("learning", probe)
    except Failure as error:
        raise NotChecked(f"repeating one batch fails: {error}") from None
    if len(losses := list(probe.losses.values())) < 2:
        raise NotChecked("the first batch has no item")
    if probe.has_fallen_by(0.01):
        return f"through the real loop, the loss on one batch falls from {losses[0]:.3g} to {min(losses):.3g}"
    causes = {
        "a loop that does not step": not probe.rates,
        "a learning rate of 0": all(rate == 0 for rate in probe.rates),
        "a detached loss, or an argmax before it": not probe.has_gradient and losses[0] != 0,
    }
    if cause := next((cause for cause, was_seen in causes.items() if was_seen), ""):
        raise Failure(f"{len(losses)} steps on one batch left the loss at {losses[0]:.4g}.\nLikely cause: {cause}.")
    raise NotChecked(
        f"{len(losses)} steps on one batch take the loss from {losses[0]:.4g} to {losses[-1]:.4g}, which is no clear "
        "fall. A low learning rate, buffers that learn, or a second objective can explain that"
    )
