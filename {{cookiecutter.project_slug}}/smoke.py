"""Prove on the CPU, with two gloo ranks, that this project's task trains to one result on any number of processes.

    python smoke.py [flags of train.py]

It runs the real engine on a small slice of the data, with the task's own model, optimizer and settings. Each step
has at most two micro-batches, and a + b rounds as b + a does, so even Adam has no rounding to amplify.
"""

from __future__ import annotations

import copy
import hashlib
import io
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.data import Subset

from engine.batches import MicroBatch
from engine.data import check_dataset, unwrap
from engine.errors import Stopped, explain
from engine.evaluation import evaluate
from engine.run import Run, prepare
from engine.schema import is_graph, scan_forms
from engine.seeds import reseed
from engine.settings import Config, read_flags, read_settings
from engine.task import Task
from engine.trainer import totals_of
from engine.warmup import lazy_names, load_weights
from engine.world import World
from train import train

SLICE = {"train": 31, "val": 23, "test": 7}  # batches of 9, 9, 9 and 4: the last leaves a rank idle
OVERRIDES = {"batch_size": 9, "micro_batch_size": 5, "epochs": 2, "device": "cpu", "precision": "fp32", "workers": 0}
DEFAULTS = "max_steps max_hours drop_last warmup_steps sync_batchnorm compile validate_every validate_every_steps"
DEFAULTS += " best_by best_mode patience checkpoint_every keep"
TOLERANCE = 1e-5

Trace = dict[tuple[int, int, str], Any]  # (step, stage, what) -> value, so that sorting puts causes before effects
START, SAMPLES, BATCH, OUTPUT, GRADIENT, WEIGHTS, SCORE = range(7)


class Failure(Exception):
    """A check failed. The text says what differs, and the likely cause."""


def spread(length: int, count: int) -> list[int]:
    return sorted({number * length // count for number in range(count)})


class Sliced:
    """The task on a few of its samples. Its own functions still see the whole data, as they would in training."""

    def __init__(self, task: Task) -> None:
        self.whole, self.notes = task, set[str]()
        self.shapes: set[tuple[int, ...]] = set()  # of the loss in training
        self.weighted = False

    def load_data(self, options: Any) -> Any:
        self.options, self.data = options, self.whole.load_data(options)
        if not isinstance(self.data, dict) or not set(self.data) <= set(SLICE):
            return self.data  # for the engine to refuse
        self.rows = {name: self.pick(name, dataset) for name, dataset in self.data.items() if dataset is not None}
        return {name: Subset(self.data[name], rows) for name, rows in self.rows.items()}

    def pick(self, name: str, dataset: Any) -> list[int]:
        check_dataset(name, dataset)
        candidates = spread(len(dataset), 5000 if isinstance(dataset, list) else 200)
        graphs = ((index, dataset[index]) for index in candidates)
        rare = scan_forms(graphs, like=dataset[0]).values() if is_graph(dataset[0]) else []
        rows = list(dict.fromkeys([*rare, *spread(len(dataset), SLICE[name])]))
        rows = rows[: max(SLICE[name], min(len(set(rare)), 103))]
        return rows[:-1] if name == "train" and len(rows) % 9 == 1 < len(rows) else rows  # BatchNorm needs two

    def step(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        totals_of(outputs := self.whole.step(model, batch))
        if torch.is_grad_enabled():  # not model.training, which a task may switch off
            self.shapes.add(tuple(outputs["loss"].shape))
            self.weighted |= "weight" in outputs
        if "weight" in outputs and outputs["loss"][outputs["weight"] == 0].any():
            self.notes.add('the loss is not 0 where "weight" is. "weight" masks nothing: multiply the loss by it too')
        return outputs

    def metrics(self, outputs: dict[str, Tensor]) -> dict[str, float]:
        try:
            return self.whole.metrics(outputs) if self.whole.metrics else {}
        except ValueError as error:  # such as an AUROC on a slice with one class
            self.notes.add(f"metrics() failed on the slice, and was left out: {error}")
            return {}

    def build_model(self, options: Any, spec: Any) -> nn.Module:
        model = self.whole.build_model(options, spec)
        for module in model.modules() if isinstance(model, nn.Module) else []:
            if isinstance(module, nn.SyncBatchNorm):
                module.__class__ = LocalBatchNorm  # type: ignore[assignment]
        self.lazy = lazy_names(model) if isinstance(model, nn.Module) else []
        return model

    def as_task(self) -> Task:
        task = self.whole
        sliced = replace(task, load_data=self.load_data, build_model=self.build_model, metrics=self.metrics)
        sliced.step, sliced.describe = self.step, lambda _: task.describe(self.data)
        if collate := task.build_collate:
            sliced.build_collate = lambda options, _, split: collate(options, self.data, split)
        if weights := task.sample_weights:
            sliced.sample_weights = lambda _: torch.as_tensor(weights(self.data))[self.rows["train"]] + 1e-9
        return sliced


class LocalBatchNorm(nn.modules.batchnorm._BatchNorm):
    """Stands in for SyncBatchNorm, which needs accelerators."""

    def _check_input_dim(self, batch: Tensor) -> None:
        pass


@contextmanager
def opened(folder: Path) -> Iterator[tuple[Run, Sliced]]:
    """A run of the sliced task in this process, which is alone or a rank, with the engine's chatter hidden."""
    with redirect_stdout(io.StringIO()), World() as world:
        task, config, options = read_settings(read_flags(sys.argv[1:]), home=Path(__file__).parent)
        changes: dict[str, Any] = OVERRIDES | {name: getattr(Config, name) for name in DEFAULTS.split()}
        # A rate meant for a huge batch must not blow up on a tiny one.
        config = replace(config, **changes, out_dir=folder, lr=min(config.lr, 0.01), clip_norm=config.clip_norm or 1)
        world.join(config.device, config.timeout)
        sliced = Sliced(task)
        yield prepare(sliced.as_task(), config, options, world), sliced


def leaves(value: Any) -> list[Any]:
    return pytree.tree_leaves([item.to_dict() if is_graph(item) else item for item in pytree.tree_leaves(value)])


def identity(value: Any) -> str:
    """A hash of the tensors, arrays, numbers and text in a sample or batch."""
    digest = hashlib.sha1()
    for leaf in leaves(value):
        if isinstance(leaf, Tensor):
            flat = leaf.detach().to_dense().flatten().clone(memory_format=torch.contiguous_format)
            leaf = flat.view(torch.uint8).numpy()
        known = isinstance(leaf, int | float | str | bytes)
        digest.update(leaf.tobytes() if hasattr(leaf, "tobytes") else ascii(leaf if known else None).encode())
    return digest.hexdigest()


def sketch(tensor: Tensor) -> Tensor:
    """Up to 10,000 of a tensor's values, and its mean, so that a large model's trace stays small."""
    flat = tensor.detach().flatten().double()
    return torch.cat([flat[:: 1 + len(flat) // 10_000], flat.mean()[None]])


def traced_training(run: Run, stop_after: int | None = None) -> Trace:
    """Train with the real loop, noting everything on the way from samples to scores."""
    trace: Trace = {}
    trainer, loader, named = run.trainer, run.loaders["train"], dict(run.model.named_parameters())
    fetcher, forward_backward, update = loader.fetcher, trainer.forward_backward, trainer.update

    def note(step: int, stage: int, what: str, tensors: dict[str, Any]) -> None:
        trace.update({(step, stage, f"{what} {name}"): sketch(t) for name, t in tensors.items() if t is not None})

    class NotingFetcher:
        def __getitem__(self, micro: MicroBatch) -> MicroBatch:
            fetched: MicroBatch = fetcher[micro]
            if micro.size:
                trace[micro.step + 1, SAMPLES, f"the samples of micro-batch {micro.number}"] = micro.data
                trace[micro.step + 1, BATCH, f"the content of micro-batch {micro.number}"] = identity(fetched.data)
            return fetched

    def noting_forward_backward(micro: MicroBatch) -> None:
        earlier = len(trainer.totals)
        run.world.watchdog.stop = micro.step + 1 == stop_after and run.world.rank == 1  # as a signal to one rank would
        forward_backward(micro)
        if micro.size:
            note(micro.step + 1, OUTPUT, f"micro-batch {micro.number}'s", {"loss": trainer.totals[earlier][1]})

    def noting_update() -> tuple[float, float]:
        result = update()
        note(run.progress.step, WEIGHTS, "the weights of", named)
        return result

    def note_gradients(*_: Any) -> None:
        note(run.progress.step + 1, GRADIENT, "the gradient of", {name: p.grad for name, p in named.items()})

    note(run.progress.step, START if run.progress.step == 0 else WEIGHTS, "the weights of", named)
    loader.fetcher = NotingFetcher()
    vars(trainer).update(forward_backward=noting_forward_backward, update=noting_update)
    trainer.optimizer.register_step_pre_hook(note_gradients)
    with suppress(Stopped):
        train(run)
    for row in run.progress.rows:
        scores = {name: torch.tensor(value) for name, value in row.items() if name.startswith("val/")}
        note(row["step"], SCORE, "the score", scores)
    return trace


def as_rank(folder: Path) -> None:
    """Under torchrun: one whole run, and one that stops in the middle of its second epoch."""
    for name in ("two", "stopped"):
        with opened(folder / name) as (run, _):
            steps = run.plan.epoch_steps
            trace = traced_training(run, stop_after=steps + steps // 2 if name == "stopped" else None)
            torch.save(trace, folder / f"{name}-{run.world.rank}.pt")


def two_ranks(folder: Path) -> list[Trace]:
    env = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}  # let set orders differ
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, "-B", *launcher.split(), __file__, *sys.argv[1:]]
    env |= {"SMOKE_FOLDER": str(folder), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode:
        ours = re.search(r"^error.*?(?=^[WE]\d{4} |\Z)", done.stderr, re.DOTALL | re.MULTILINE)
        raise Failure((ours[0] if ours else done.stderr).strip())
    return [torch.load(folder / f"two-{rank}.pt", weights_only=True) for rank in range(2)]


def first_difference(one: Trace, other: Trace, stages: range = range(7), since: int = 0) -> str:
    for key in sorted(key for key in one.keys() | other.keys() if key[1] in stages and key[0] >= since):
        a, b = one.get(key), other.get(key)
        where = f"{f'step {key[0]}' if key[0] else 'the start'}, in {key[2]}"
        if not isinstance(a, Tensor) or not isinstance(b, Tensor) or a.shape != b.shape:
            if isinstance(a, Tensor) or isinstance(b, Tensor) or a != b:
                return where
        elif not torch.allclose(a, b, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True):
            return f"{where} (by {(a - b).abs().max():.2g})"
    return ""


def loose_state(model: nn.Module) -> dict[str, str]:
    """The modules' attributes that no checkpoint holds."""
    return {
        f"{prefix}.{name}".lstrip("."): identity(value)
        for prefix, module in model.named_modules()
        for name, value in [*vars(module).items(), *module.named_buffers(recurse=False)]
        if name not in vars(nn.Module()) and (name in vars(module) or name in module._non_persistent_buffers_set)
    }


def has_running_statistics(model: nn.Module) -> bool:
    return any(getattr(module, "track_running_stats", False) for module in model.modules())


class Checks:
    """Each check returns its line, or raises. They run in order, and later ones use what earlier ones found."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.cause = folder, ""

    def one_process(self) -> str:
        with opened(self.folder / "one") as (self.run, self.sliced):
            self.one = traced_training(self.run)
        shapes = sorted(self.sliced.shapes)
        sizes = {len(samples) for (_, stage, _), samples in self.one.items() if stage == SAMPLES}
        if len(sizes) > 1 and len(shapes) == 1 and not self.sliced.weighted:
            seen = f"the loss has shape {list(shapes[0])} for {min(sizes)} samples and for {max(sizes)}"
            if math.prod(shapes[0]) == 1:
                cure = 'Return one loss per item, with reduction="none".'
                raise Failure(
                    f"{seen}, so the result depends on the ranks.\nLikely cause: a mean or sum in step. {cure}"
                )
            self.sliced.notes.add(f"{seen}. If step averages over samples, the result depends on the ranks")
        if len(sizes) > 1 and {(size, size) for size in sizes} <= {shape[:2] for shape in shapes}:
            self.sliced.notes.add("the loss is n by n for n samples. Was a column [n, 1] broadcast against a row [n]?")
        return f"one process trains, with a loss per item (shape {list(shapes[0])})"

    def lazy_parameters(self) -> str:
        model, unreached = self.run.model, self.run.constants["unreached"]
        learning = {what.split()[-1] for (_, stage, what), g in self.one.items() if stage == GRADIENT and g.any()}
        idle = [name for name, p in model.named_parameters() if p.requires_grad and name not in learning]
        for names, text in ((unreached, "never reached, so frozen"), (idle, "no gradient on this slice")):
            if names:
                self.sliced.notes.add(f"{text}: {', '.join(names)}")
        if left := lazy_names(model):
            raise Failure(f"still lazy: {', '.join(left)}")
        return f"{len(self.sliced.lazy) - len(unreached)} of {len(self.sliced.lazy)} lazy tensors are materialised"

    def separate_splits(self) -> str:
        data = self.sliced.data
        for name in (name for name in ("val", "test") if data.get(name) is not None):
            if shared := overlap(self.sliced, name):
                raise Failure(f"{shared} of the {name} samples are in train too.\nLikely cause: load_data's split.")
        return "validation and test samples are not in train"

    def each_sample_once(self) -> str:
        self.cause = self.diagnose()
        self.ranks = two_ranks(self.folder)
        steps, length = self.run.plan.epoch_steps, len(self.sliced.rows["train"])
        drawn = sorted(item for trace in self.ranks for item in trace.items() if item[0][1] == SAMPLES)
        epochs = [[i for (step, *_), part in drawn if (step - 1) // steps == epoch for i in part] for epoch in (0, 1)]
        if not self.run.task.sample_weights and any(sorted(order) != list(range(length)) for order in epochs):
            raise Failure(f"an epoch of {length} samples used {sorted(epochs[0])}. The sampler has been changed.")
        if epochs[0] == epochs[1] and length > 5:
            raise Failure("both epochs have the same order. The loop no longer calls set_epoch.")
        if found := first_difference(self.ranks[0], self.ranks[1], stages=range(WEIGHTS, SCORE)):
            raise Failure(f"the replicas differ at {found}.\nLikely cause: code that changes weights in place.")
        seen = f"draw {length} samples by weight" if self.run.task.sample_weights else f"see {length} samples once each"
        return f"two ranks {seen}, in a new order each epoch, and end equal"

    def same_result(self) -> str:
        self.two = self.ranks[1] | self.ranks[0]
        # Running statistics are rank 0's, so scores are compared below instead, from one checkpoint.
        self.stages = range(SCORE if has_running_statistics(self.run.model) else SCORE + 1)
        if found := first_difference(self.one, self.two, self.stages):
            raise Failure(f"two ranks first differ from one process at {found}.")
        what = "gradients, weights and scores" if SCORE in self.stages else "gradients and weights (BatchNorm aside)"
        return f"two ranks match one process in {what}"

    def resume(self) -> str:
        with opened(self.folder / "stopped") as (run, _):
            step, resumed = run.progress.step, traced_training(run)
        if found := first_difference(resumed, self.two, self.stages, since=step + 1):
            raise Failure(f"the run resumed at step {step} first differs from the unbroken one at {found}.")
        return f"a run stopped at step {step} on two ranks and resumed on one matches too"

    def checkpoint(self) -> str:
        saved = torch.load(self.folder / "two" / "last.pt", weights_only=True)
        with opened(self.folder / "fresh") as (run, _):
            load_weights(run.model, saved)
            scores = evaluate(run.model, run.task, run.loaders["val"], run.config) if "val" in run.loaders else {}
        for name, score in (scores or {}).items():
            logged = saved["progress"]["rows"][-1].get(name, float("inf"))
            if abs(score - logged) > TOLERANCE * (1 + abs(score)):
                raise Failure(f"a fresh model with the checkpoint has {name} {score:.6g}, but {logged:.6g} was logged.")
        return "the checkpoint loads into a fresh model" + " and gives the logged scores" * bool(scores)

    def learning(self) -> str:
        self.cause = ""
        with opened(self.folder / "fresh") as (run, _):
            losses, optimizer = [], run.trainer.optimizer
            batches = [micro.data for micro in run.loaders["train"]]
            batch = next((b for b in batches if totals_of(run.task.step(run.model, copy.deepcopy(b)))[0][2]), None)
            for _ in range(20 if batch is not None else 0):
                reseed("one batch")  # the same dropout each time
                _, loss, count = totals_of(run.task.step(run.model.train(), copy.deepcopy(batch)))[0]
                (loss / count).backward()
                nn.utils.clip_grad_norm_(run.model.parameters(), 1)
                optimizer.step()
                run.model.zero_grad()
                losses.append(float(loss.detach() / count))
        if not losses or not min(losses) < losses[0]:
            seen = f"20 steps on one batch left the loss at {losses[0]:.4g}" if losses else "no batch has an item"
            raise Failure(f"{seen}.\nLikely cause: a detached loss, an argmax before it, or a learning rate of zero.")
        return f"the loss on one batch falls from {losses[0]:.3g} to {min(losses):.3g}"

    def diagnose(self) -> str:
        """Why runs would differ, should they: repeat things in this process, and see which do not repeat."""
        with opened(self.folder / "fresh") as (run, _):
            micro = next(iter(run.loaders["train"].sampler))
            batches = [run.loaders["train"].fetcher[micro].data for _ in range(2)]
            weights, before, losses = copy.deepcopy(run.model.state_dict()), loose_state(run.model), []
            for _ in range(2):
                run.model.load_state_dict(weights)
                reseed("repeat")
                losses.append(identity(run.task.step(run.model.train(), copy.deepcopy(batches[0]))["loss"]))
        private = "Draw from torch's, random's or numpy.random's own functions, which train.py seeds."
        source = run.config.task.read_text(errors="replace") if run.config.task else ""
        loose = [name for name, value in loose_state(run.model).items() if before.get(name) != value]
        buffers = [n for n, b in run.model.named_buffers() if n in weights and not b.equal(weights[n])]
        if identity(batches[0]) != identity(batches[1]):
            return f"the dataset or collate function draws from a private generator. {private}"
        if identity(batches[0]) != self.one[1, BATCH, "the content of micro-batch 0"]:
            return "load_data makes its data or split with an unseeded generator. Give it a fixed seed."
        if found := re.search(r"get_rank|get_world_size|\b(LOCAL_)?RANK\b|WORLD_SIZE", source):
            return f"the task depends on the rank ({found[0]}). Remove that: train.py shares out the work."
        if loose:
            return f"state outside the state dict ({', '.join(loose[:5])}). Make it a parameter, or do without it."
        if losses[0] != losses[1]:
            return f"step or the model draws from a private generator, or counts its calls in a global. {private}"
        if buffers and not has_running_statistics(run.model):
            return f"the forward pass updates {', '.join(buffers[:5])}, and each rank sees only its own micro-batches."
        return "layers or data built in the order of a set, which differs between processes. Use sorted()."


def overlap(sliced: Sliced, name: str) -> str:
    """What share of a split is in the training data too, if that is more than natural duplicates explain."""
    trained, held = sliced.data["train"], sliced.data[name]
    (base, rows), (other_base, other_rows) = unwrap(trained), unwrap(held)
    if base is other_base and rows is not None and other_rows is not None:
        shared = int(torch.isin(other_rows, rows).sum())
        return f"{shared}" if shared else ""

    def key(sample: Any) -> str:
        return identity(sample) if any(hasattr(leaf, "shape") for leaf in leaves(sample)) else repr(sample)

    def same_batch(first: int, second: int) -> bool:
        """Samples may be mere numbers, which each split's own collate function looks up."""
        made = []
        for split, sample in (("train", trained[first]), (name, held[second])):
            collate = collates[split]
            reseed("overlap")
            made.append(identity(collate([sample])) if collate else "")
        return made[0] == made[1]

    build = sliced.whole.build_collate
    collates = {split: build and build(sliced.options, sliced.data, split) for split in ("train", name)}
    seen, counts, deadline = dict[str, int](), Counter[str](), time.monotonic() + 3
    for index in (index for index in range(min(len(trained), 100_000)) if time.monotonic() < deadline):
        seen[sample_key := key(trained[index])] = index
        counts[sample_key] += 1
    picks = spread(len(held), 100)
    twins = [(seen[found], index) for index in picks if (found := key(held[index])) in seen]
    share = sum(same_batch(*pair) for pair in twins) / len(picks)
    natural = sum(count for count in counts.values() if count > 1) / counts.total()
    return f"{share:.0%}" if share > 0.05 + 2 * natural else ""


def main() -> None:
    torch.set_num_threads(1)  # the number of threads changes rounding
    if "SMOKE_FOLDER" in os.environ:
        return as_rank(Path(os.environ["SMOKE_FOLDER"]))
    for name in [name for name in os.environ if re.match("SLURM_|OMPI_|PMI_|(LOCAL_)?RANK$|WORLD_SIZE$", name)]:
        del os.environ[name]  # inside a job too, this process is on its own
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="smoke-") as folder:
        tempfile.tempdir = os.environ["TMPDIR"] = folder  # torchrun and PyG leave files there
        checks = Checks(Path(folder))
        order = [checks.one_process, checks.lazy_parameters, checks.separate_splits, checks.each_sample_once]
        for check in [*order, checks.same_result, checks.resume, checks.checkpoint, checks.learning]:
            try:
                print(f"ok    {check()}", flush=True)
            except (Exception, SystemExit) as error:
                if isinstance(error, SystemExit) and not error.code:
                    raise
                text = str(error) if isinstance(error, Failure) else explain(error)
                differs = re.search("differ|disagree|change in the|was logged", text) and "Likely cause" not in text
                text += f"\nLikely cause: {checks.cause}" if checks.cause and differs else ""
                print(f"FAIL  {check.__name__.replace('_', ' ')}: " + text.replace("\n", "\n      "))
                raise SystemExit("smoke: FAILED") from None
    for note in sorted(checks.sliced.notes):
        print(f"note  {note}")
    print(f"smoke: PASSED in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
