"""Checks across ranks: each sample once, one process's result, a resume on another number, and the checkpoint."""

from __future__ import annotations

import json
import re
import shutil
from contextlib import suppress

import torch

from ddp_extras.indices import under_subsets
from ddp_smoke import Failure, NotChecked
from ddp_smoke.diagnosis import likely_cause
from ddp_smoke.launching import Lab, run_program
from ddp_smoke.probes import Probe
from ddp_smoke.settings import SLICED_TASK
from ddp_smoke.traces import TOLERANCE, Stage, Trace, first_difference


def differs(lab: Lab, text: str) -> Failure:
    cause = ""
    with suppress(Exception):  # a guess that cannot be made must not hide the finding
        cause = likely_cause(lab, text)
    return Failure(f"{text}\nLikely cause: {cause}" if cause else text)


def both_ranks(lab: Lab) -> Trace:
    paths = [lab.folder / f"two-{rank}.pt" for rank in range(2)]
    if not all(path.exists() for path in paths):
        raise NotChecked("two ranks do not train")
    first, second = (torch.load(path, weights_only=True) for path in paths)
    return second | first


def two_ranks(lab: Lab) -> str:
    """The observer watches the launch, the collectives, the order of each epoch and the replicas."""
    is_one_sample = lab.trained().splits["train"].length == 1
    lab.launch_two_ranks()
    known = "No gradient reached" + "|the same input" * is_one_sample  # lazy_parameters, or train.py, says that
    lab.observed = [each for each in lab.observed if each.verdict != "note" or not re.search(known, each.text)]
    try:
        return each_sample_once(lab, both_ranks(lab))
    except NotChecked:
        lab.observed = [finding for finding in lab.observed if finding.verdict == "FAIL"]
        if lab.observed:
            raise
    output = (lab.folder / "output").read_text(errors="replace")
    ours = re.search(r"^error.*?(?=^[WE]\d{4} |^error|^Rank \d+ stops|\Z)", output, re.DOTALL | re.MULTILINE)
    error = (ours[0] if ours else output).strip()
    raise differs(lab, error) if "disagree" in error else Failure(error)


def each_sample_once(lab: Lab, trace: Trace) -> str:
    tracer, size = lab.trained(), lab.small.batch_size
    workers = f", with {min(lab.real.workers, 2)} loader worker(s) each" if lab.real.workers else ""
    if tracer.splits["train"].is_stream:
        return f"two ranks read the stream{workers}"
    if tracer.task.sample_weights or tracer.task.sample_order:
        return f"two ranks take the samples {'by weight' if tracer.task.sample_weights else 'in order'}{workers}"
    drawn = [value for (_, stage, _), value in trace.items() if stage == Stage.SAMPLES]
    seen = sorted(sample for epoch, part in drawn if epoch == 0 for sample in part)
    length = len(tracer.rows["train"]) or 1
    wanted = min(8 * size, length - length % size if lab.small.drop_last and length > 1 else length)
    if not len(set(seen)) == len(seen) == wanted:
        raise Failure(f"an epoch of {length} samples used {seen}. The sampler has been changed.")
    return (
        f"two ranks see each of {wanted} samples once{workers}" if wanted > 1 else "two ranks train on the one sample"
    )


def cannot_compare(lab: Lab) -> str:
    """Why one process, with the micro-batches of the two ranks, need not give their result."""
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
    two = both_ranks(lab)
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
    """One process resumes the two ranks' run or, where it need not match them, its own."""
    name, unbroken = ("one", lab.trained().trace) if cannot_compare(lab) else ("two", both_ranks(lab))
    folder = shutil.copytree(lab.folder / name, lab.folder / "resumed")
    step = min(int(path.stem.removeprefix("step-")) for path in folder.glob("step-*.pt"))
    shutil.copy(folder / f"step-{step}.pt", folder / "last.pt")
    try:
        resumed = lab.traced("resumed").trace
    except Failure as error:
        raise differs(lab, str(error)) from None
    if found := first_difference(resumed, unbroken, comparable_stages(lab), since=step + 1):
        raise differs(lab, f"the run resumed at step {step} first differs from the unbroken one at {found}.")
    saver = "one process" if name == "one" else "two ranks"
    return f"a run saved at step {step} by {saver} resumes on one, and matches too"


def checkpoint(lab: Lab) -> str:
    both_ranks(lab)
    path, splits = lab.folder / "two" / "last.pt", lab.trained().splits
    lab.probe(Probe)
    if not any(name.startswith("val") for name in splits):
        import predict

        predict.load(path, task=SLICED_TASK)
        return "the checkpoint loads into a fresh model"
    logged = {name: value for row in lab.log("two") for name, value in row.items() if name.startswith("val")}
    output = run_program("predict.py", [str(path), "--score", "--task", str(SLICED_TASK), "--device", "cpu"])
    for name, score in json.loads(output.splitlines()[-1]).items():
        if isinstance(logged.get(name), float) and abs(score - logged[name]) > TOLERANCE * (1 + abs(score)):
            base = under_subsets(splits["train"].dataset)
            if hasattr(base, "set_epoch") and base is under_subsets(splits[name.partition("/")[0]].dataset):
                raise NotChecked("validation shares its dataset with training, whose set_epoch changes it")
            seen = f"a fresh model with the checkpoint has {name} {score:.6g}, but {logged[name]:.6g} was logged."
            raise differs(lab, seen)
    return "predict.py loads the checkpoint into a fresh model, and gives the logged scores"
