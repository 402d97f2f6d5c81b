"""Whether the model learns, and whether its replicas stay equal."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ddp_smoke.observer.checks.epochs import name_in
from ddp_smoke.observer.events import Event, Process, Run
from ddp_smoke.observer.findings import Finding
from ddp_smoke.observer.source import files_of, text_at

AVERAGES_WEIGHTS = re.compile(
    r"all_reduce\((p|param|parameter|w|weight)\b(?!\.grad)"
    r"|\b(\w+) in .*\b(parameters|named_parameters|state_dict)\(.*(\n.*){1,5}all_reduce\(\2\b(?!\.grad)"
    r"|(?i:(average|avg|sync)_?(param|weight|model)|local_?sgd|fed_?avg|parameters_to_vector)"
)


@dataclass
class Parameter:
    """With its digests in each step of its optimizer."""

    name: str
    shape: list[int]
    ddp: str | None  # the line that wrapped it
    may_differ: bool
    is_frozen: bool
    optimizer: Event
    steps: list[Event] = field(default_factory=list)
    weights: list[int | None] = field(default_factory=list)
    gradients: list[int | None] = field(default_factory=list)

    @property
    def learns(self) -> bool:
        """Some optimizers do without .grad. Torch's own leave a parameter alone if that is None."""
        return any(self.gradients) or (set(self.gradients) == {None} and len(set(self.weights)) > 1)


def parameters_of(process: Process) -> dict[Any, Parameter]:
    parameters, own = {}, {}
    for optimizer in process.of("optimizer"):
        own[optimizer.number] = [Parameter(**row, optimizer=optimizer) for row in optimizer.parameters]
        for position, each in enumerate(own[optimizer.number]):
            parameters[optimizer.at, optimizer.number, position, each.name, str(each.shape)] = each
    for step in process.of("step"):
        for each, weight, gradient in zip(own[step.optimizer], step.weights, step.gradients, strict=False):
            each.steps.append(step)
            each.weights.append(weight)
            each.gradients.append(gradient)
    return {key: each for key, each in parameters.items() if each.steps}


def listed(parameters: list[Parameter]) -> str:
    names = [each.name or f"a tensor of shape {each.shape}" for each in parameters]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def check_gradients(run: Run) -> Iterator[Finding]:
    processes = [process for process in run.ranks or run.processes.values() if process.of("step")]
    if not processes:
        return
    ranks = list(map(parameters_of, processes))
    learning = {key for rank in ranks for key, each in rank.items() if each.learns}
    if not learning:
        yield no_gradient(processes[0])
        return
    yield Finding("ok", "Gradients reach the optimizer.")
    idle = [each for key, each in ranks[0].items() if key not in learning and not each.is_frozen]
    idle = [each for each in idle if len(each.steps) > 2 and set(each.gradients) == {None}]
    if idle:
        text = f"No gradient reached {listed(idle)} in {len(idle[0].steps)} steps. If that lasts, they never learn."
        fix = "# Look for .detach() or no_grad on the way to the loss. If it is meant: parameter.requires_grad_(False)"
        yield Finding("note", text, (idle[0].optimizer.at,), fix)


def no_gradient(process: Process) -> Finding:
    step = process.of("step")[-1]
    before = [
        event for event in process.events[: process.events.index(step)] if event.kind in ("backward", "zero_grad")
    ]
    backwards = process.of("backward")
    optimizer = name_in(step.at, r"\.step\(([\w.]+)\)", name_in(step.at, r"([\w.]+)\.step\(", "optimizer"))
    text = "Every gradient was zero or None in every step, so the model learns nothing.\n"
    if not backwards:
        return Finding("FAIL", text + "backward() is never called.", (step.at,), "loss.backward()  # before the step")
    if all(event.is_zero for event in backwards):
        return zero_loss(process, text)
    if before and before[-1].kind == "zero_grad":
        fix = f"{text_at(before[-1].at)}  # move it to after {optimizer}.step()"
        return Finding("FAIL", text + "zero_grad() runs between backward() and the step.", (before[-1].at,), fix)
    text += "The loss does not depend on the optimizer's parameters: they are another model's, or it is detached."
    fix = f"{optimizer} = type({optimizer})(model.parameters(), lr={step.rates[0]})  # once the model is final\n"
    fix += "# Or remove the .detach(), .item(), round() or torch.tensor() between the model and the loss."
    return Finding("FAIL", text, (process.of("optimizer")[0].at, backwards[0].at), fix)


def zero_loss(process: Process, text: str) -> Finding:
    at = process.of("backward")[0].at
    path = at.rpartition(":")[0]
    lines = enumerate(linecache.getlines(path), 1)
    losses = [f"{path}:{number}" for number, line in lines if re.search(r"(cross_entropy|CrossEntropyLoss)\(", line)]
    if not losses or not any(event.is_one_column for event in process.of("forward")):
        return Finding("FAIL", text + "The loss is exactly 0.", (at,), "# Check the loss's targets, mask and weight.")
    text += "The model has one output, and the cross-entropy over one class is always 0."
    fix = text_at(losses[0]).replace("cross_entropy", "binary_cross_entropy_with_logits")
    fix = fix.replace("CrossEntropyLoss", "BCEWithLogitsLoss") + "\n# For regression, use the mean squared error."
    return Finding("FAIL", text, (losses[0],), fix)


def drifts(own: Parameter, other: Parameter) -> bool:
    if own.may_differ or other.may_differ:
        return False
    shorter, longer = sorted((own.weights, other.weights), key=len)
    if len(shorter) == 1:
        return bool(own.ddp) and own.gradients[0] != other.gradients[0]
    equal = [a == b for a, b in zip(shorter, longer, strict=False)]
    is_averaged = False in equal and True in equal[equal.index(False) :]  # every few steps, as in local SGD
    # Under Join the ranks count their steps differently, so the same weights come at another step.
    return not is_averaged and not set(shorter[1:][-2:]) & set(longer)


def check_drift(run: Run) -> Iterator[Finding]:
    if run.of("unused"):  # DDP has then not reduced the gradients, which has a finding of its own
        return
    first, has_compared = parameters_of(run.ranks[0]), False
    for rank in run.ranks[1:]:
        if any(each.ddp and len(each.steps) > 2 for each in first.values()) and never_steps(rank):
            text = f"The replicas drift apart: rank {rank.rank} never calls the optimizer's step, and rank 0 does."
            at = run.ranks[0].of("step")[0].at
            yield Finding("FAIL", text, (at,), f"{text_at(at)}  # on every rank")
            return
        pairs = [(first[key], each) for key, each in parameters_of(rank).items() if key in first]
        has_compared |= any(len(a.steps) > 1 and len(b.steps) > 1 and not a.may_differ for a, b in pairs)
        drifting = [pair for pair in pairs if drifts(*pair)]
        wrapped = [pair for pair in drifting if pair[0].ddp]
        outside = [pair for pair in drifting if not pair[0].ddp]
        yield from (drift(run.ranks[0], group) for group in (wrapped, outside) if group)
        if drifting:
            return
    if has_compared:
        yield Finding("ok", "The replicas do not drift apart.")
    else:
        yield Finding("skip", "The replicas were not compared, since no two ranks took two steps on the same weights.")


def never_steps(process: Process) -> bool:
    """It has no need to, if the new weights are broadcast."""
    names = [getattr(event, "name", "") for event in process.of("collective")]
    has_had_time = len(process.of("backward")) > 2 and not process.of("step")
    return has_had_time and names.count("broadcast") < 2


def drift(process: Process, pairs: list[tuple[Parameter, Parameter]]) -> Finding:
    own, other = pairs[0]
    text = f"The replicas drift apart: {listed([pair[0] for pair in pairs])}. Each GPU trains a model of its own.\n"
    for step, other_step in zip(own.steps, other.steps, strict=False):
        if step.rates != other_step.rates and own.gradients[0] == other.gradients[0]:
            rates = " and ".join(next(p for p in zip(step.rates, other_step.rates, strict=True) if p[0] != p[1]))
            text += f"The learning rate differs between ranks in step {step.number}: {rates}."
            fix = "scheduler.step()  # on every rank; for ReduceLROnPlateau, on a score that is all-reduced first"
            if step is own.steps[0]:
                fix = f"lr={step.rates[0]}  # the same on every rank"
            return Finding("FAIL", text, (own.optimizer.at,), fix)
    differs = [a != b for a, b in zip(own.gradients, other.gradients, strict=False)]
    changed = next(
        (n for n, (a, b) in enumerate(zip(own.weights, other.weights, strict=False)) if a != b), len(differs)
    )
    if not any(differs[: changed or 1]):
        text += "The gradients are equal, but the ranks start from different weights, or change them on their own."
        fix = "for tensor in model.state_dict().values():  # after making, loading or changing the weights\n"
        return Finding("FAIL", text, (own.ddp or own.optimizer.at,), fix + "    torch.distributed.broadcast(tensor, 0)")
    cause, at, fix = unsynchronised(process, own) if own.ddp else unwrapped(process, own)
    if is_surely_a_fault(process, own):
        return Finding("FAIL", text + cause, at, fix)
    return Finding(
        "note", f"{text}{cause}\nThat is right if you average them later, or if they should differ.", at, fix
    )


def is_surely_a_fault(process: Process, own: Parameter) -> bool:
    """Weights may differ by design: in a model that is split over the ranks, or one that is averaged now and then."""
    start = next(number for number, event in enumerate(process.events) if event.kind in ("forward", "backward", "step"))
    names = " ".join(event.name for event in process.events[start:] if event.kind == "collective")
    is_split = not own.ddp and re.search("all_gather(?!_object)|all_to_all|scatter|send|recv", names)
    is_trained_alone = not own.name and not any(row["ddp"] for row in own.optimizer.parameters)  # such as an input
    code = "".join(files_of([event.at for event in process.of("joined", "optimizer", "step", "collective")]))
    return not (is_split or is_trained_alone or AVERAGES_WEIGHTS.search(code))


def unsynchronised(process: Process, own: Parameter) -> tuple[str, tuple[str, ...], str]:
    wrapper = name_in(own.ddp or "", r"^([\w.]+) = ", "model")
    forwards = [event for event in process.of("forward") if event.has_grad]
    through = [event for event in forwards if event.syncs is not None]
    bypass = next((event for event in forwards if event.bypasses and event.is_training), None)
    if through and not any(event.syncs for event in through):
        fix = f"with contextlib.nullcontext() if is_last_micro_batch else {wrapper}.no_sync():  # forward and backward"
        return "Every forward pass runs under no_sync(), so the gradients are never averaged.", (through[0].at,), fix
    if bypass or not through:
        at = (bypass or own.steps[0]).at
        fix = f"output = {wrapper}(inputs)  # call the wrapper, and let its forward() call your other methods"
        if ".module(" in text_at(at):
            fix = text_at(at).replace(".module(", "(")
        cause = "The forward pass bypasses the DDP wrapper, so the gradients are not averaged."
        return cause, (at, own.ddp or ""), fix
    fix = "# Run the last backward() of each step outside no_sync(), and then change .grad alike on all ranks."
    return "The gradients differ between ranks at the step.", (own.steps[0].at,), fix


def unwrapped(process: Process, own: Parameter) -> tuple[str, tuple[str, ...], str]:
    if not any(row["ddp"] for optimizer in process.of("optimizer") for row in optimizer.parameters):
        model = name_in(own.optimizer.at, r"([\w.]+)\.parameters\(\)", "model")
        fix = f"{model} = torch.nn.parallel.DistributedDataParallel({model})  # once it is on its GPU"
        return "The model is not wrapped in DDP, and its gradients are not averaged.", (own.optimizer.at,), fix
    fix = (
        "# Make them a part of the model before DDP wraps it, and use them in its forward(). Or, before each step:\n"
        "for parameter in parameters_outside:\n"
        "    torch.distributed.all_reduce(parameter.grad)\n"
        "    parameter.grad /= torch.distributed.get_world_size()"
    )
    return "They are outside the DDP wrapper, so their gradients are not averaged.", (own.optimizer.at,), fix
