"""Checks across ranks: each sample once, one process's result, a resume on another number, and the checkpoint."""

from __future__ import annotations

import json

from ddp_smoke import Failure, NotChecked
from ddp_smoke.diagnosis import likely_cause
from ddp_smoke.launching import Lab, run_program
from ddp_smoke.settings import SLICED_TASK
from ddp_smoke.traces import TOLERANCE, Stage, Trace, first_difference
from ddp_smoke.wrapping import SlicedTask


def differs(lab: Lab, text: str) -> Failure:
    cause = likely_cause(lab, text)
    return Failure(f"{text}\nLikely cause: {cause}" if cause else text)


def both_ranks(lab: Lab, name: str) -> Trace:
    try:
        first, second = lab.rank_traces(name)
    except Failure:
        raise NotChecked("two ranks do not train") from None
    return second | first


def each_sample_once(lab: Lab) -> str:
    tracer = lab.trained()
    lab.launch_two_ranks()
    try:
        first, second = lab.rank_traces("two")
        lab.rank_traces("stopped")
    except Failure as failure:
        raise differs(lab, str(failure)) if "disagree" in str(failure) else failure from None
    if found := first_difference(first, second, [Stage.WEIGHTS]):
        raise Failure(f"the replicas differ at {found}.")
    workers = f", with {min(lab.real.workers, 2)} loader worker(s) each" if lab.real.workers else ""
    if tracer.splits["train"].is_stream:
        return f"two ranks read the stream, and stay equal{workers}"
    drawn = [value for (_, stage, _), value in sorted((first | second).items()) if stage == Stage.SAMPLES]
    epochs = [[sample for epoch, part in drawn if epoch == number for sample in part] for number in (0, 1)]
    length = len(tracer.rows["train"])
    wanted = min(length - length % lab.small.batch_size if lab.small.drop_last else length, len(epochs[0]) or length)
    if tracer.has("sample_weights"):
        seen = f"draw {wanted} samples by weight"
    elif all(len(set(order)) == len(order) for order in epochs) and is_whole_epoch(lab, len(epochs[0]), length):
        seen = f"see {wanted} samples once each"
    else:
        raise Failure(f"an epoch of {length} samples used {sorted(epochs[0])}. The sampler has been changed.")
    can_differ = lab.small.shuffle and length > lab.small.batch_size and bool(epochs[1])
    if can_differ and epochs[0][: len(epochs[1])] == epochs[1]:
        raise Failure("both epochs have the same order. The loop no longer calls set_epoch.")
    order = ", in a new order each epoch" if can_differ else ""
    return f"two ranks {seen}{order}, and stay equal{workers}"


def is_whole_epoch(lab: Lab, seen: int, length: int) -> bool:
    size = lab.small.batch_size
    return seen == min(8 * size, length - length % size if lab.small.drop_last else length)


def cannot_compare(lab: Lab) -> str:
    """Why one process, cut as the two ranks are, need not give their result."""
    tracer = lab.trained()
    if tracer.has_shared_norms:
        return "synchronised BatchNorm sees both ranks' micro-batches at once, and one process does not"
    if tracer.buffers_move and (lab.real.allow_local or not lab.small.deterministic):
        return "the model's buffers follow the micro-batches that run at once"
    return ""


def comparable_stages(lab: Lab) -> list[Stage]:
    """Running statistics are rank 0's, so with them the scores are compared from one checkpoint instead."""
    return [stage for stage in Stage if stage != Stage.SCORE or not lab.trained().has_statistics]


def same_result(lab: Lab) -> str:
    two = both_ranks(lab, "two")
    if reason := cannot_compare(lab):
        raise NotChecked(reason)
    if found := first_difference(lab.trained().trace, two, comparable_stages(lab)):
        raise differs(lab, f"two ranks first differ from one process at {found}.")
    has_scores = Stage.SCORE in comparable_stages(lab) and any(stage == Stage.SCORE for _, stage, _ in two)
    what = "gradients, weights and scores" if has_scores else "gradients and weights"
    if lab.trained().has_statistics and not lab.real.deterministic:
        lab.notes.add("BatchNorm sees one micro-batch, so real runs differ with its size. See --sync-batchnorm")
    if lab.small.deterministic and not lab.real.deterministic:
        what += " (under --deterministic, since forward passes change buffers)"
    return f"at one micro-batch size, two ranks match one process in {what}, in the run's first and last steps"


def resume(lab: Lab) -> str:
    two = both_ranks(lab, "two")
    both_ranks(lab, "stopped")
    step = lab.checkpoint("stopped")["progress"]["step"]
    try:
        resumed, ranks = (
            (both_ranks(lab, "resumed"), "two") if cannot_compare(lab) else (lab.traced("stopped").trace, "one")
        )
    except Failure as error:
        raise differs(lab, str(error)) from None
    if found := first_difference(resumed, two, comparable_stages(lab), since=step + 1):
        raise differs(lab, f"the run resumed at step {step} first differs from the unbroken one at {found}.")
    return f"a run stopped at step {step} on two ranks and resumed on {ranks} matches too"


def checkpoint(lab: Lab) -> str:
    both_ranks(lab, "two")
    path = lab.folder / "two" / "last.pt"
    SlicedTask.current = SlicedTask(lab.real, lab.small)
    if "val" not in lab.trained().splits:
        import predict

        predict.load(path, task=SLICED_TASK)
        return "the checkpoint loads into a fresh model"
    logged = {name: value for row in lab.log("two") for name, value in row.items()}
    output = run_program("predict.py", [str(path), "--score", "--task", str(SLICED_TASK), "--device", "cpu"])
    for name, score in json.loads(output.splitlines()[-1]).items():
        if name.startswith("val/") and isinstance(score, float):
            before = logged.get(name, float("inf"))
            if abs(score - before) > TOLERANCE * (1 + abs(score)):
                raise differs(
                    lab, f"a fresh model with the checkpoint has {name} {score:.6g}, but {before:.6g} was logged."
                )
    return "predict.py loads the checkpoint into a fresh model, and gives the logged scores"
