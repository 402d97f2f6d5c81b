"""Train a model with DistributedDataParallel (DDP). Any number of processes computes one process's gradient.
This file is the whole trainer. Its `distributed`, `warm_up` and `GraphCollate` also work in a loop of your own.

    python train.py                                      one process, on a GPU if there is one
    torchrun --standalone --nproc-per-node 2 train.py    two; it also runs on several nodes, and under srun or mpirun
"""

from __future__ import annotations

import copy
import gc
import hashlib
import importlib.util
import inspect
import io
import json
import math
import os
import random
import re
import signal
import socket
import sys
import threading
import time
import traceback
from argparse import SUPPRESS, ArgumentError, ArgumentParser
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, fields, is_dataclass, make_dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin, get_type_hints

import torch
import torch.distributed as dist
import torch.distributed.nn  # if imported after init_process_group, it keeps gloo's threads alive and aborts the exit
import yaml
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from torch.utils import data as torch_data
from tqdm import tqdm

HAS_EXTRAS = importlib.util.find_spec("ddp_extras") is not None and torch.__version__ >= "2.6.0.dev0"
if HAS_EXTRAS:  # rare settings, more checks, clearer errors and older checkpoints
    from ddp_extras import for_train as extras
COPY_EXTRAS = "copy ddp_extras/ beside train.py. It needs torch 2.6 or newer."
FORMAT = 3  # of checkpoints
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # BatchNorm's, which each rank keeps for itself
Row = dict[str, Any]

# ---- The task. Overwrite it here, or write task.py beside this file, or pass --task FILE.
if not {"load_data", "build_model", "step"} & globals().keys():  # yours are used, wherever you paste or import them

    def load_data(options: Any) -> dict[str, Any]:
        points = torch.randn(2000, 2)
        data = torch_data.TensorDataset(points, (points > 0).long() @ torch.tensor([2, 1]))  # each point's quadrant
        return dict(zip(("train", "val", "test"), torch_data.random_split(data, [1600, 200, 200]), strict=True))

    def build_model(options: Any, spec: Any) -> nn.Module:
        say("There is no task.py, so this is the built-in demo. For your own task, pass --task FILE.")
        return nn.Sequential(nn.LazyLinear(64), nn.ReLU(), nn.LazyLinear(4))

    def step(model: nn.Module, batch: Any) -> dict[str, Tensor]:
        logits = model(batch[0])
        losses = nn.functional.cross_entropy(logits, batch[1], reduction="none")  # one for each item, not their mean
        return {"loss": losses, "accuracy": logits.argmax(1) == batch[1]}


# ---- The settings. Each field is a flag and a key of config.yaml, and its comment is its help.
@dataclass(frozen=True)
class Config(extras.RareSettings if HAS_EXTRAS else object):  # type: ignore[misc]
    # Files
    task: Path | None = None  # the task file (task.py beside train.py)
    config: Path | None = None  # the settings file (config.yaml beside train.py)
    out_dir: Path | None = None  # the run's folder; a checkpoint in it is resumed (new, in runs/)
    # Length and batches
    epochs: int | None = None  # passes over the training data (10, or as many as --max-steps needs)
    max_steps: int | None = None  # end after this many steps, if that comes first
    batch_size: int = 64  # samples per optimizer step, over all ranks
    micro_batch_size: int | None = None  # samples per forward pass (the batch size / ranks)
    shuffle: bool = True  # a new order each epoch
    drop_last: bool = False  # leave out each epoch's last, short batch
    # Optimizer and schedule
    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"  # unless the task builds its own
    lr: float = 1e-3  # peak learning rate
    momentum: float = 0.0  # for sgd
    weight_decay: float = 0.0  # as the optimizer applies it
    clip_norm: float | None = None  # largest norm of the whole gradient
    schedule: Literal["cosine", "linear", "wsd", "constant", "step", "plateau"] = "cosine"  # after the warm-up
    warmup_steps: int = 0  # steps over which the learning rate rises to --lr
    min_lr: float = 0.0  # the lowest learning rate of the schedule
    scheduler_every: Literal["step", "epoch"] | None = None  # how often the task's scheduler steps: step or epoch
    # Validation and checkpoints
    validate_every: int = 1  # epochs between validations
    validate_every_steps: int | None = None  # steps between validations, in place of epochs
    best_by: str = "val/loss"  # the logged score that picks best.pt
    best_mode: Literal["min", "max"] | None = None  # whether min or max is better (known for loss and accuracy)
    patience: int | None = None  # end after this many validations with no new best
    log_every: int | None = None  # steps between rows of the log, besides each epoch's
    checkpoint_every: int | None = None  # steps between checkpoints, besides those after epochs
    checkpoint_seconds: float = 600.0  # the longest time between checkpoints
    # Arithmetic and hardware
    seed: int = 0  # of all random numbers
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"  # of the forward pass
    device: str = "auto"  # auto, or a device type such as cpu or cuda
    workers: int = 0  # loader processes per rank
    timeout: float = 300.0  # seconds that a step may take before the run gives up


MAY_CHANGE_ON_RESUME = "epochs max_steps micro_batch_size log_every checkpoint_every checkpoint_seconds".split()
OF_THE_MACHINE = ("device", "workers", "pack_gb", "timeout")  # these may differ between ranks too


# ---- The loop. It runs on every rank.
def main(argv: Sequence[str] | None = None) -> Row:  # the best row of the log, with the test scores and out_dir
    with torch.random.fork_rng([]), ExitStack() as restore:  # the caller's random numbers go on as they were
        restore.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            restore.callback(numpy.random.set_state, numpy.random.get_state())
        task, config, options = read_settings(sys.argv[1:] if argv is None else argv)
        # The launcher starts this file once for each rank, and sets RANK and WORLD_SIZE. Never spawn here too.
        with distributed(config.device, config.timeout) as device:
            restore.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
            return train(task, config, options, device)


def train(task: Any, config: Config, options: Any, device: torch.device) -> Row:  # noqa: C901, PLR0912, PLR0915
    new = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    new = on_rank_zero(extras.claim_folder, new, config, options, job) if HAS_EXTRAS else broadcast(new)
    folder = RunFolder(config.out_dir or Path(new).absolute())
    saved = on_rank_zero(folder.open)  # the checkpoint to resume; empty in a new run
    data = load_on_every_rank(task.prepare_data, task.load_data, options, config.seed)
    spec = task.describe(data) if task.describe else {}
    splits, batching = open_splits(task, data, options, config, saved.get("batching", {}))
    config, lengths = splits["train"].choose_lengths(replace(config, out_dir=folder.path), saved)
    context = Context(options, spec, data, folder.path, lengths["total_steps"])

    seed_everything(config.seed, "model")
    model = task.build_model(options, spec).to(device)
    objective = Objective(model, task.step, device, config.precision, config.seed)
    # Lazy layers get their shapes from a few forward passes. DDP and the optimizer need those shapes.
    header = {"unreached": warm_up_on_splits(objective, splits, config.micro_batch_size, context)} | lengths
    if HAS_EXTRAS:  # --init-from, --sync-batchnorm, --compile and so on
        header |= extras.adapt_model(objective, config, job, on_rank_zero, is_new_run=not saved)

    settings = asdict(config) | asdict(options)
    optimizers, schedulers = build_optimizers(task, model, SimpleNamespace(**settings | lengths))  # usually one of each
    optimized = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
    fixed_parts = nn.ModuleList(meant_for_evaluation(model, set(optimized)))
    model.train()  # pretrained models come in evaluation mode, and need their dropout
    fixed_parts.eval()
    new_scaler = partial(torch.amp.GradScaler, device.type) if torch.__version__ >= "2.3" else torch.cuda.amp.GradScaler
    scaler = new_scaler(enabled=config.precision == "fp16")  # or small gradients round to zero
    # Whatever has a state_dict can be saved: add your own. The model is the plain one, so its keys have no "module.".
    state = {"model": model, "optimizer": optimizers, "scheduler": schedulers, "scaler": scaler}
    header |= {"settings": json.loads(json.dumps(settings, default=str)), "spec": spec, "batching": batching}
    header |= {"facts": agreed_facts(settings, splits, spec, batching.pop("more_data", {}), model, optimized)}
    run = Run(config, folder, model, state, header)
    if HAS_EXTRAS:  # batch_loss, after_step, --ema-decay, --keep, --skip-bad-steps and so on
        extras.adapt_run(run, task, objective, splits, job, all_gather)
    progress = run.resume(saved) if saved else run.progress
    ddp, scored = wrap(objective, config), run.parts["model"]
    catch_stop_signals()
    say(f"{lengths['total_steps']} steps of {config.batch_size} samples, from step {progress.step}, in {folder.path}")

    def begin_step() -> None:
        nonlocal context, ddp
        context = replace(context, step=progress.step, epoch=progress.epoch)
        if task.before_step:
            seed_everything(config.seed, "before step", progress.step)
            task.before_step(model, context)
            if {parameter for parameter in model.parameters() if parameter.requires_grad} != set(objective.trained):
                ddp = wrap(objective, config)  # DDP reduces only what was trainable when it was made

    def score(kind: str) -> Row:  # "val" or "test": it covers val_NAME and test_NAME too
        here = replace(context, step=progress.step, epoch=progress.latest_epoch(), model=scored)
        names = [name for name in splits if name.startswith(kind)]
        rows = [evaluate(task, objective, splits[name], config, replace(here, split=name)) for name in names]
        return dict(chain(*map(dict.items, rows)))

    timed = [each for each in schedulers if not isinstance(each, ReduceLROnPlateau)]  # that one follows the scores
    step_schedulers, epoch_schedulers = ([], timed) if config.scheduler_every == "epoch" else (timed, [])
    loader = splits["train"].training_loader(config)
    job.seconds_left, context = job.timeout, replace(context, step=-1)
    run.validate_and_save(score)  # a resumed run may have stopped just before its validation
    while not run.is_over():
        loader.sampler.set_epoch(progress.epoch)  # or every epoch has the same order
        set_dataset_epoch(splits["train"].dataset, progress.epoch)
        if lengths["epoch_steps"]:
            begin_step()  # before the loader's workers start, so that they see what before_step does to the dataset
        loader.sampler.start_at(progress.step, progress.step_in_epoch)  # a run may resume in the middle of an epoch
        for micro_batches in tqdm(loader, leave=False, disable=True if job.rank else None):  # this rank's share
            if context.step != progress.step:
                begin_step()
            model.zero_grad()
            result = compute_gradients(ddp, micro_batches, context, scaler, run)  # no_sync and backward: see below
            # .grad is now the same on every rank, so all take the same step, and the replicas stay equal.
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            grad_norm = nn.utils.clip_grad_norm_(objective.clipped, config.clip_norm or math.inf)
            if is_usable := run.is_usable(result, grad_norm):  # not if fp16 overflowed, or the batch has no item
                for optimizer in optimizers:
                    scaler.step(optimizer)
            scaler.update()
            if task.after_step:
                task.after_step(model, context, is_usable)
            for scheduler in step_schedulers:
                scheduler.step()
            progress.step += 1
            progress.step_in_epoch += 1
            if progress.step_in_epoch != loader.sampler.steps:  # an epoch's last step is validated below
                run.validate_and_save(score)
                if run.is_over():
                    return run.finish(score)
        for scheduler in epoch_schedulers:
            scheduler.step()
        progress.epoch, progress.step_in_epoch = progress.epoch + 1, 0
        run.validate_and_save(score)
    return run.finish(score)  # test the best weights


def wrap(objective: Objective, config: Config) -> Any:
    objective.trained[:] = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    if HAS_EXTRAS and config.deterministic:  # DDP adds gradients in an order that depends on the number of ranks
        return extras.ExactSums(objective)
    if job.size == 1:
        return objective
    # A rare branch or relation is unused on some ranks. Without the search, the others would wait for its gradient.
    ddp = DDP(objective, find_unused_parameters=True, gradient_as_bucket_view=True)
    ddp.broadcast_buffers = False  # they were sent just now. To send them in every step would hide that they drift.
    return ddp


def compute_gradients(ddp: Any, micro_batches: list[MicroBatch], context: Context, scaler: Any, run: Run) -> Any:
    """Add to .grad the gradient of the mean loss over the items of all ranks. Every rank must call this."""
    objective, progress, sums = getattr(ddp, "module", ddp), run.progress, Sums()
    outputs_of = objective.batch_loss(micro_batches, context) if objective.batch_loss else objective.outputs
    ranks = job.size if isinstance(ddp, DDP) else 1  # DDP averages over the ranks
    for micro in micro_batches:
        # Gradients add up locally, and DDP all-reduces them in the last backward. no_sync must enclose forward too.
        with nullcontext() if micro is micro_batches[-1] else ddp.no_sync():
            loss_sum = ddp(outputs_of, micro, context, sums)
            if not progress.items_per_sample:
                progress.items_per_sample = broadcast(float(sums.get("loss", (0, 0))[1]) / micro.size or 1.0)
            # Not this micro-batch's own mean: a mean of means is wrong when they have unequal numbers of items.
            # The true number is known only after the last forward pass, so all divide by the same estimate.
            expected_items = progress.items_per_sample * micro.global_size
            scaler.scale(loss_sum * (ranks / expected_items)).backward()
    if hasattr(ddp, "all_reduce"):  # --deterministic
        ddp.all_reduce()
    # One small all-reduce counts the items. It also tells all ranks, in the same step, of a request to stop or save.
    numbers = [*sums.get("loss", (0, 0)), *run.requests()]
    totals = torch.stack([widen(torch.as_tensor(x).to(loss_sum.device, non_blocking=True)) for x in numbers])
    if job.size > 1:  # one process may be on a device that has no collectives, such as MPS
        dist.all_reduce(totals)
    correction = (expected_items / totals[1]).nan_to_num(posinf=0)
    gradients = [parameter.grad for parameter in objective.trained if parameter.grad is not None]
    if gradients and not (correction.is_cpu and correction == 1):  # asking a GPU would wait for it
        torch._foreach_mul_(gradients, correction.float())
    return SimpleNamespace(sums=sums, totals=totals, micro_batches=micro_batches, context=context)


def build_optimizers(task: Any, model: nn.Module, settings: Any) -> tuple[list[Any], list[Any]]:
    parameters = list(model.parameters())  # frozen ones too, since they may be unfrozen later
    groups = extras.decay_groups(parameters, settings) if HAS_EXTRAS else parameters  # for --weight-decay-on
    if task.build_optimizer:
        built = task.build_optimizer(model, settings)
    elif settings.optimizer == "sgd":
        built = torch.optim.SGD(groups, settings.lr, settings.momentum, weight_decay=settings.weight_decay)
    else:
        devices = ("cuda", "cpu") if torch.__version__ >= "2.4" else ("cuda",)
        can_fuse = all(p.device.type in devices and p.is_floating_point() and p.is_contiguous() for p in parameters)
        adam = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
        built = adam(groups, settings.lr, weight_decay=settings.weight_decay, fused=can_fuse or None)
    optimizers = list(built) if isinstance(built, list | tuple) else [built]
    return optimizers, [each for optimizer in optimizers for each in build_schedulers(task, optimizer, settings)]


def build_schedulers(task: Any, optimizer: Any, settings: Any) -> list[Any]:
    def lr_factor(step: int) -> float:
        floor, warmup = settings.min_lr / (settings.lr or 1), settings.warmup_steps
        left = max(0, settings.total_steps - step) / max(1, settings.total_steps - warmup)
        heights = {"cosine": (1 - math.cos(math.pi * left)) / 2, "linear": left, "constant": 1.0}
        return (step + 1) / warmup if step < warmup else floor + (1 - floor) * heights[settings.schedule]

    if task.build_scheduler:
        return [task.build_scheduler(optimizer, settings)]
    if settings.schedule in ("wsd", "step", "plateau"):
        return extras.other_schedulers(optimizer, settings, settings.best_mode)
    return [] if optimizer.param_groups[0]["lr"] is None else [LambdaLR(optimizer, lr_factor)]  # Adafactor has none


# ---- Forward passes, and what they return
# Where the run stands. A function of the task gets it by naming a last parameter `context`.
@dataclass(frozen=True)
class Context:
    options: Any = None
    spec: Any = None  # what the task's describe returned
    data: Any = None  # what load_data returned
    out_dir: Path | None = None
    total_steps: int = 0
    split: str = "train"
    step: int = 0  # optimizer steps done
    epoch: int = 0
    model: Any = None  # in evaluation
    micro_batch: int = 0  # its number within the batch
    samples: Sequence[int] = ()  # the numbers of its samples in their split
    is_repeat: bool = False


# What DDP wraps. DDP must see every forward pass, so the task's step runs inside this module.
class Objective(nn.Module):
    def __init__(self, model: nn.Module, step: Any, device: torch.device, precision: str, seed: int) -> None:
        super().__init__()
        self.model, self.step, self.device, self.seed = model, step, device, seed
        self.dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision)
        self.no_sync = nullcontext  # one process does without DDP
        self.batch_loss: Any = None
        self.trained: list[Any] = []  # the parameters that DDP reduces
        self.clipped: Any = self.trained

    def outputs(self, micro: MicroBatch, context: Context) -> Any:
        job.seconds_left = job.timeout
        context = replace(context, micro_batch=micro.number, samples=micro.samples, is_repeat=micro.is_repeat)
        batch = micro.batch if self.device.type == "cpu" else copy_to(self.device, micro.batch)
        seed_everything(self.seed, "compute", micro.step, micro.number)  # so that dropout does not depend on the rank
        with torch.autocast(self.device.type, self.dtype) if self.dtype else nullcontext():
            return self.step(self.model if context.model is None else context.model, batch, context=context)

    def forward(self, outputs_of: Callable[..., Row], micro: MicroBatch, context: Context, sums: Sums) -> Tensor:
        own = sums_of(outputs_of(micro, context), micro.size)
        sums.add({} if micro.is_repeat else own)
        return own["loss"][0] * (0 if micro.is_repeat else 1)


# Totals and counts. Unlike means, they can be added over micro-batches, steps and ranks.
class Sums(dict[str, tuple[Any, Any]]):
    def add(self, more: Row, prefix: str = "") -> None:
        for name, (total, count) in sorted(more.items(), key=lambda item: item[0] != "loss"):  # the loss first
            so_far = self.get(prefix + name, (0, 0))
            self[prefix + name] = so_far[0] + widen(total), so_far[1] + widen(count)

    def over_ranks(self) -> Sums:
        whole = Sums()
        for share in all_gather({name: (float(total), float(count)) for name, (total, count) in self.items()}):
            whole.add(share)
        return whole

    def means(self) -> Row:
        return {name: total / count for name, (total, count) in self.over_ranks().items() if count}


def widen(x: Any) -> Any:  # to float64, so that the order of a sum does not matter
    return x.detach().to(torch.float32 if x.is_mps else torch.float64) if torch.is_tensor(x) else x


def sums_of(outputs: Row, samples: int) -> Row:
    """The total and the count of the loss, and of each value to log. A single number stands for a mean."""
    is_mean = "loss" in outputs and outputs["loss"].dim() == 0
    if is_mean and "count" not in outputs:
        raise UserError('step returned a scalar loss. Pass reduction="none", or return {"loss": mean, "count": n}.')
    items, sums = widen(torch.as_tensor(outputs["count"]).squeeze()) if is_mean else samples, {}
    for name in (name for name in outputs if name[0] != "_" and not (is_mean and name == "count")):
        value = torch.as_tensor(outputs[name])
        total = value.sum(dtype=torch.promote_types(value.dtype, torch.float32))
        total = total if value.dim() else items * total.where(total.isfinite() | (items > 0), 0)  # 0 items: a NaN mean
        sums[name] = total, value.numel() if value.dim() else items
    weight = sums.pop("weight", None)
    return sums | {"loss": (sums["loss"][0], weight[0])} if weight and "loss" in sums and not is_mean else sums


@torch.no_grad()
def evaluate(task: Any, objective: Objective, split: Split, config: Config, context: Context) -> Row:
    """Score each sample once, without DDP. Every rank must call this."""
    for statistic in (x for name, x in context.model.named_buffers() if name.endswith(STATISTICS) and job.size > 1):
        dist.broadcast(statistic, 0)  # they differ between ranks, and rank 0's are the ones saved
    modes = {module: module.training for module in context.model.modules()}
    context.model.eval()
    sums, kept = Sums(), []
    for (micro,) in split.evaluation_loader(config, in_batches=bool(task.batch_loss)):
        outputs = objective.outputs(micro, context)
        sums.add({} if micro.is_repeat else sums_of(outputs, micro.size))
        if (task.metrics or task.batch_loss) and not micro.is_repeat:
            kept.append((micro.step, micro.number, micro.size, copy_to(torch.device("cpu"), outputs)))
    scores, parts = sums.means(), sorted(chain(*all_gather(kept)))
    seed_everything(objective.seed, "metrics")
    if task.batch_loss:
        scores |= on_rank_zero(objective.batch_loss.scores, parts, context)
    if task.metrics:
        metrics = partial(task.metrics, join_outputs([part[-1] for part in parts]), context=context)
        scores |= on_rank_zero(lambda: {name: x if isinstance(x, str) else float(x) for name, x in metrics().items()})
    for module, training in modes.items():
        module.train(training)
    return {f"{context.split}/{name}": value for name, value in scores.items()}


def join_outputs(parts: list[Row]) -> Row:
    joined: Row = {}
    for name in dict.fromkeys(chain(*parts)):
        values = [part[name] for part in parts if name in part]
        if isinstance(values[0], list | tuple):
            joined[name] = list(chain(*values))
        elif len({torch.as_tensor(value).shape[1:] for value in values}) == 1:  # else their widths differ
            whole = torch.cat([torch.atleast_1d(torch.as_tensor(value)) for value in values])
            joined[name] = whole.float() if whole.dtype in (torch.float16, torch.bfloat16) else whole
    return joined


def copy_to(device: torch.device, value: Any) -> Any:
    move = partial(copy_to, device)  # the original may be the dataset's own, so it is left alone
    if torch.is_tensor(value):  # copied even on the CPU, since a tensor from a loader worker keeps a file open
        return value.detach().to(device, non_blocking=device.type not in ("cpu", "mps"), copy=device.type == "cpu")
    if hasattr(value, "to"):
        return copy.copy(value).apply(move) if hasattr(value, "node_stores") else copy.copy(value).to(device)
    if isinstance(value, list | tuple):
        return type(value)(*map(move, value)) if hasattr(value, "_fields") else type(value)(map(move, value))
    if isinstance(value, Mapping):
        return {key: move(part) for key, part in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{each.name: move(getattr(value, each.name)) for each in fields(value) if each.init})
    return SimpleNamespace(**move(vars(value))) if isinstance(value, SimpleNamespace) else value


# ---- Data: from the task's splits to each rank's micro-batches, and the warm-up of lazy layers on them
class MicroBatch(NamedTuple):
    step: int
    number: int  # within the batch
    samples: Sequence[int]
    size: int
    global_size: int  # the samples of all ranks in this step
    is_repeat: bool = False  # it only keeps an idle rank in step with the others, and counts for nothing
    batch: Any = None


# Yields this rank's micro-batches of each batch. The stock sampler repeats samples to make the ranks even.
class ExactSampler(torch_data.DistributedSampler):
    def __init__(self, data: Any, size: int, most: int, shuffle: bool, drop_last: bool = False) -> None:
        super().__init__(data, shuffle=shuffle, seed=data.seed)
        self.split, self.batch_size, self.most, self.rounding = data, size, most, math.floor if drop_last else math.ceil
        self.start_at(-1, 0)

    def start_at(self, step: int, step_in_epoch: int) -> None:
        self.order = self.split.order(self.epoch, self.shuffle)  # the same on every rank
        self.steps = self.rounding(len(self.order) / self.batch_size)
        self.first_step, self.starts = step, range(0, len(self.order), self.batch_size)[step_in_epoch : self.steps]

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[Any]:
        for step, start in enumerate(self.starts, self.first_step):
            batch = self.order[start : start + self.batch_size].tolist()
            parts = self.split.cut(self.most, batch)
            micros = [MicroBatch(step, number, part, len(part), len(batch)) for number, part in enumerate(parts)]
            # All ranks must run equally many forward passes, or their collectives would not match.
            micros += [micro._replace(is_repeat=True) for micro in islice(cycle(micros), -len(parts) % job.size)]
            yield micros[job.rank :: job.size]


# A DataLoader indexes it with a list of micro-batches, and it fills in their batches.
@dataclass
class Split(torch_data.Dataset[Any]):
    dataset: Any
    collate: Any
    seed: int
    workers: int

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        return [micro._replace(batch=self.fetch(micro)) for micro in micro_batches]

    def fetch(self, micro: MicroBatch) -> Any:
        seed_everything(self.seed, "fetch", micro.step, micro.number)  # so augmentation depends on no rank or worker
        read = getattr(self.dataset, "__getitems__", None) or (lambda samples: [self.dataset[n] for n in samples])
        return (self.collate or torch_data.default_collate)(read(list(micro.samples)))

    def order(self, epoch: int, shuffle: bool) -> Any:
        generator = torch.Generator().manual_seed(seed_for(self.seed, "order", epoch))
        return torch.randperm(len(self), generator=generator) if shuffle else torch.arange(len(self))

    def cut(self, most: int, samples: list[int]) -> list[list[int]]:
        count = math.ceil(len(samples) / most)
        return [samples[len(samples) * part // count : len(samples) * (part + 1) // count] for part in range(count)]

    def start_worker(self, number: int) -> None:
        os.setpgrp()  # launchers signal a rank's whole process group, but its workers must live until it has saved

    def load(self, sampler: Any) -> Any:
        how: Row = {"worker_init_fn": self.start_worker, "pin_memory": self.workers > 0 and job.device.type != "cpu"}
        return torch_data.DataLoader(self, None, sampler=sampler, num_workers=self.workers, collate_fn=list, **how)

    def training_loader(self, config: Any) -> Any:
        sampler = ExactSampler(self, config.batch_size, config.micro_batch_size, config.shuffle, config.drop_last)
        return self.load(sampler)

    def evaluation_loader(self, config: Any, in_batches: bool = False) -> Any:
        sampler = ExactSampler(self, config.batch_size if in_batches else len(self), config.micro_batch_size, False)
        return self.load([[micro] for micro in chain.from_iterable(sampler)])

    def preview(self, most: int, size: int, rare_first: bool = False) -> Iterator[MicroBatch]:
        count = min(most, len(self))
        parts = self.cut(size, [number * len(self) // count for number in range(count)])
        return chain.from_iterable(self.load([[MicroBatch(-1, 0, part, len(part), len(part))] for part in parts]))

    def choose_lengths(self, config: Config, saved: Row) -> tuple[Config, Row]:
        size = min(math.ceil(config.batch_size / job.size), saved.get("settings", {}).get("micro_batch_size", math.inf))
        epoch_steps = (math.floor if config.drop_last else math.ceil)(len(self) / config.batch_size) or None
        epochs = config.epochs or (math.ceil(config.max_steps / (epoch_steps or 1)) if config.max_steps else 10)
        total_steps = min(epochs * (epoch_steps or math.inf), config.max_steps or math.inf)
        if total_steps == math.inf:
            raise UserError("The train data is less than a batch, or a stream with no length, which needs --max-steps.")
        config = replace(config, epochs=epochs, micro_batch_size=config.micro_batch_size or size)
        return config, {"epoch_steps": epoch_steps, "total_steps": total_steps}


def set_dataset_epoch(dataset: Any, epoch: int) -> None:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    elif isinstance(dataset, torch_data.Subset | torch_data.ConcatDataset):
        for part in dataset.datasets if isinstance(dataset, torch_data.ConcatDataset) else [dataset.dataset]:
            set_dataset_epoch(part, epoch)


def load_on_every_rank(prepare: Any, load: Any, options: Any, seed: int) -> Row:
    """Rank 0 goes first, since it may download, and then one rank of each other node, for that node's own disk."""
    data = None
    for is_my_turn in (job.rank == 0, job.rank > 0 and job.local_rank == 0):
        seed_everything(seed, "data")
        data = (prepare or load)(options) if is_my_turn else data
        if is_my_turn and HAS_EXTRAS and extras.has_drawn(partial(seed_everything, seed, "data")):
            data = None  # load again: filling a cache may draw numbers that reading it does not, and shift a split
        all_gather(None)
    seed_everything(seed, "data")
    return load(options) if prepare or data is None else data


def open_splits(task: Any, data: Row, options: Any, config: Config, stored: Row) -> tuple[dict[str, Split], Row]:
    splits = {}
    for name in sorted(data, key=lambda name: name != "train"):
        dataset, collate = data[name], task.build_collate(options, data, name) if task.build_collate else None
        sampler = getattr(getattr(dataset, "batch_sampler", None), "sampler", None)
        if type(dataset) is torch_data.DataLoader and type(sampler).__name__ in ("RandomSampler", "SequentialSampler"):
            dataset, collate = dataset.dataset, collate or data[name].collate_fn
        splits[name] = Split(dataset, collate, config.seed, config.workers)
        if hasattr(dataset, "edge_subgraph"):  # one Data or HeteroData, for full-batch training
            splits[name] = Split([dataset.to(job.device)], lambda graphs: graphs[0], config.seed, workers=0)
    if HAS_EXTRAS:  # streams, PyG's loaders, packed graphs and so on
        return splits, extras.extend(splits, task, data, config, stored, GraphCollate, all_gather, seed_everything, job)
    for name, split in splits.items():
        if isinstance(split.dataset, torch_data.IterableDataset) or not hasattr(split.dataset, "__getitem__"):
            raise UserError(f"The {name} data cannot be indexed. For streams and PyG's loaders, {COPY_EXTRAS}")
    lists = {name: replace(split, collate=list) for name, split in splits.items() if not split.collate}
    if "train" in lists and hasattr(next(lists["train"].preview(1, 1)).batch[0], "edge_stores"):
        collate = GraphCollate(chain.from_iterable(m.batch for s in lists.values() for m in s.preview(len(s), 8)))
        splits |= {name: replace(split, collate=collate) for name, split in lists.items()}
    return splits, {"plain_order": True}


class GraphCollate:
    """PyG takes a batch's types from its first graph, and drops or misplaces the rest. This gives each every type."""

    def __init__(self, graphs: Iterable[Any]) -> None:
        self.empty: dict[Any, Row] = {}  # for each type and attribute, what a graph that lacks them gets
        for graph in graphs:
            for store in graph.stores:
                empty = self.empty.setdefault(store._key, {})
                for name, value in store.items():
                    if name not in empty or self.has_content(value):  # an empty value may have the wrong shape
                        empty[name] = self.emptied(value, graph.__cat_dim__(name, value, store))

    def __call__(self, graphs: Sequence[Any], **pyg_options: Any) -> Any:
        from torch_geometric.data import Batch

        padded = list(map(self.pad, graphs))
        for stores in zip(*(graph.stores for graph in padded), strict=True):
            for name in set().union(*stores) - set.intersection(*map(set, stores)):
                if any(self.has_content(store.pop(name, [])) for store in stores):
                    raise ValueError(f"Only some graphs have '{name}' for {stores[0]._key}. Give it to all, or none.")
        return Batch.from_data_list(padded, **pyg_options)

    def pad(self, graph: Any) -> Any:
        own, padded = {store._key: store for store in graph.stores}, copy.copy(graph)
        present = [(key, [name for name, x in store.items() if self.has_content(x)]) for key, store in own.items()]
        if present == [(key, list(empty)) for key, empty in self.empty.items()]:
            return padded  # it lacks nothing
        if unknown := [key for key in own if key not in self.empty and len(own[key])]:
            raise ValueError(f"A graph has the types {unknown}, which none had when GraphCollate was made.")
        vars(padded).update(_node_store_dict={}, _edge_store_dict={})  # so that all batches have one order of types
        for key, empty in self.empty.items():
            store = padded.stores[0]
            if key is not None:
                store = padded.get_edge_store(*key) if isinstance(key, tuple) else padded.get_node_store(key)
            store.update(own.get(key, {}))
            filled = [name for name in store if self.has_content(store[name]) and (name != "num_nodes" or store[name])]
            for name in (name for name in empty if name not in filled):
                if not filled or (name.startswith("edge_") and "edge_index" not in filled):
                    store[name] = empty[name]
            if "num_nodes" in empty:
                store.num_nodes = store.num_nodes
        return padded

    def has_content(self, value: Any) -> bool:
        return value.numel() > 0 if torch.is_tensor(value) else not hasattr(value, "__len__") or len(value) > 0

    def emptied(self, value: Any, joined_dim: int | None) -> Any:
        if not torch.is_tensor(value) or value.layout is not torch.strided:
            return 0 if isinstance(value, int | float) else []
        without_rows = value.narrow(joined_dim, 0, 0) if value.dim() and joined_dim is not None else value
        return torch.zeros(without_rows.shape, dtype=value.dtype)


@torch.no_grad()
def warm_up(model: nn.Module, forward: Callable[[Any], Any], batches: Iterable[Any]) -> list[str]:  # noqa: C901
    """Call forward(batch) until no tensor is lazy. Freeze the layers that no batch reaches, and name their tensors."""

    def lazy_names() -> list[str]:
        return [name for name, x in chain(model.named_parameters(), model.named_buffers()) if nn.parameter.is_lazy(x)]

    def own_tensors(layer: nn.Module) -> list[Any]:
        return [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]

    def refuse(name: str, *_: Any) -> NoReturn:
        raise ValueError(f"The lazy layer '{name}' was called after the warm-up. Give its input size, in a new run.")

    if not lazy_names():
        return []
    # The passes must leave no trace in counters and caches, or GCNConv(cached=True) would keep their graph.
    ready = [layer for layer in model.modules() if not any(map(nn.parameter.is_lazy, own_tensors(layer)))]
    values = {tensor: tensor.to("cpu", copy=True) for layer in ready for tensor in own_tensors(layer)}
    attributes = [{k: copy.copy(v) if type(v) in (list, dict, set) else v for k, v in vars(x).items()} for x in ready]
    modes = {layer: layer.training for layer in model.modules()}
    for layer in modes:
        layer.training &= not hasattr(layer, "track_running_stats")  # so that a lazy BatchNorm learns nothing
    for batch in batches:
        forward(batch)
        if not lazy_names():
            break
    for layer, before in zip(ready, attributes, strict=True):
        layer.__dict__ = {name: value for name, value in before.items() if name in vars(layer)}
    for tensor, value in values.items():
        tensor.data = value.to(tensor.device)
    for layer, training in modes.items():
        layer.training = training
    if unreached := lazy_names():
        say(f"No batch reached these lazy tensors, so their layers are frozen: {', '.join(unreached)}")
    for name in {name.rpartition(".")[0] for name in unreached}:
        layer = model.get_submodule(name)
        for tensor in own_tensors(layer):
            if nn.parameter.is_lazy(tensor):
                tensor.materialize((getattr(layer, "out_channels", 1), 1))  # DDP refuses even a frozen lazy tensor
            tensor.requires_grad_(False).zero_()
        layer.register_forward_pre_hook(partial(refuse, name), prepend=True)
    return unreached


# Every rank sees the same batches, and a layer's first weights depend on the seed and its name alone.
def warm_up_on_splits(objective: Objective, splits: Row, size: Any, context: Context) -> list[str]:
    def batches() -> Iterator[tuple[MicroBatch, Context]]:
        for name, split in splits.items():
            yield from ((micro, replace(context, split=name)) for micro in split.preview(2048, size, rare_first=True))
            objective.model.eval()  # for the splits after train

    with ExitStack() as hooks:
        for name, layer in objective.model.named_modules():
            if any(map(nn.parameter.is_lazy, chain(layer.parameters(), layer.buffers()))):
                seed_layer = partial(lambda name, *_: seed_everything(objective.seed, "layer", name), name)
                hooks.enter_context(layer.register_forward_pre_hook(seed_layer, prepend=True))
        hooks.callback(setattr, job, "seconds_left", math.inf)  # what follows may rightly be slow
        return warm_up(objective.model, lambda batch: objective.outputs(*batch), batches())


def meant_for_evaluation(module: nn.Module, optimized: set[Any]) -> Iterator[nn.Module]:  # such as a teacher
    for child in module.children():
        is_fixed = child.state_dict() and not any(p.requires_grad and p in optimized for p in child.parameters())
        is_lone = module.training and re.search("BatchNorm|InstanceNorm|Dropout", type(child).__name__)
        yield from [child] if not child.training and (is_fixed or is_lone) else meant_for_evaluation(child, optimized)


# ---- What DDP assumes, and never checks
def agreed_facts(settings: Row, splits: Row, spec: Any, more_data: Row, model: nn.Module, optimized: list[Any]) -> Row:
    """What must be equal on all ranks, and when a run resumes. Tensors are matched by position, so order matters."""
    facts: Row = {key: str(x) for key, x in settings.items() if not isinstance(x, Path) and key not in OF_THE_MACHINE}
    facts |= digests("spec", spec) | digests("data", more_data) | {"splits": list(splits)}
    for name, split in splits.items():
        first, second = (digests(f"{name} data", [micro.batch for micro in split.preview(32, 32)]) for _ in range(2))
        facts |= {f"{name} data length": len(split)} | dict(first.items() & second.items())  # all that is not random
    names = {tensor: name for name, tensor in chain(model.named_parameters(), model.named_buffers())}
    if not names.keys() >= set(optimized):
        raise UserError("The optimizer has parameters outside the model, which DDP would miss. Put them in the model.")
    for role, tensors in {"tensor": names, "optimized tensor": optimized}.items():
        facts |= {f"{role} {number}": f"{names[x]} {list(x.shape)}" for number, x in enumerate(tensors)}
    if found := differences(facts, broadcast(facts)):
        lines = [f"  {name}: {own} on rank {job.rank}, {first} on rank 0\n" for name, (own, first) in found.items()]
        advice = "Give all the same flags and files, seed private generators, and sort sets and folder listings."
        raise UserError(f"The ranks disagree on the settings, the data or the model:\n{''.join(lines[:5])}{advice}")
    return facts


def digests(name: str, value: Any, depth: int = 6) -> Row:  # a number for each tensor and text within the value
    value = torch.tensor(value.copy()) if type(value).__name__ == "ndarray" and value.dtype.kind in "biuf" else value
    if torch.is_tensor(value) and value.layout is torch.strided:
        value = value.flatten()[:: 1 + value.numel() // 2**20]  # a weighted sum of a part, since last bits may vary
        values = (100 * value.real.double()).asinh().nan_to_num(1, 2, 3).cpu()  # or large ones hide the rest
        return {name: float(values @ torch.arange(1, len(values) + 1).double().sin() / (1 + values.norm()))}
    value = dict(enumerate(value)) if isinstance(value, list | tuple) else value
    value = value.to_dict() if hasattr(value, "edge_stores") else value
    found: Row = {name: value if len(str(value)) < 50 else seed_for(value)} if type(value) in (str, int) else {}
    for key, part in (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).items() if depth else ():
        found |= digests(f"{name}[{key!r}]", part, depth - 1)
    return found


def differences(ours: Row, theirs: Row) -> dict[str, tuple[Any, Any]]:
    pairs = {name: (own, theirs[name]) for name, own in ours.items() if str(own) != str(theirs.get(name, own))}
    is_close = partial(math.isclose, rel_tol=1e-6, abs_tol=1e-5)
    return {name: pair for name, pair in pairs.items() if type(pair[0]) is not float or not is_close(*pair)}


def checksums(model: nn.Module) -> dict[str, float]:
    tensors = {name: x for name, x in model.state_dict().items() if getattr(x, "layout", None) is torch.strided}
    return {name: float((tensor * 1).abs().sum(dtype=torch.float32)) for name, tensor in tensors.items()}


# ---- The run: its progress, log and checkpoints
@dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    step_in_epoch: int = 0
    logged_step: int = 0
    validated_step: int = 0
    best: float | None = None
    validations_since_best: int = 0
    skipped_in_a_row: int = 0
    items_per_sample: float = 0.0  # in the run's first micro-batch
    sums: Sums = field(default_factory=Sums)  # this rank's, since the last row of the log
    rows: list[Row] = field(default_factory=list)  # the log's newest
    log_size: int = 0  # the bytes of metrics.jsonl before them

    def latest_epoch(self) -> int:
        return self.epoch - (self.step_in_epoch == 0)


# Owns the progress, and validates, logs and saves when that is due. Every rank calls its methods.
class Run:
    def __init__(self, config: Config, folder: RunFolder, model: nn.Module, state: Row, header: Row) -> None:
        self.config, self.folder, self.model, self.header, self.progress = config, folder, model, header, Progress()
        self.parts: Row = {}
        for name, value in state.items():  # a list's parts are called name, name_2 and so on
            members = enumerate(value if isinstance(value, list) else [value], 1)
            self.parts |= {f"{name}_{number}".removesuffix("_1"): part for number, part in members}
        self.finite_names = [name for name, total in checksums(model).items() if math.isfinite(total)]
        self.must_stop, self.unsaved_seconds = False, 0.0  # the same on all ranks
        self.saved_step, self.saved_at = {"last.pt": 0, "best.pt": 0}, {"last.pt": time.monotonic()}
        self.recent_seconds = 30  # an epoch may be one short step, so it is not saved if last.pt is as new as this

    def resume(self, saved: Row) -> Progress:
        self.progress = Progress(**saved["progress"] | {"sums": Sums({} if job.rank else saved["progress"]["sums"])})
        self.saved_step["last.pt"] = self.progress.step
        found = differences(self.header["facts"], saved["facts"])
        changed = {name: values for name, values in found.items() if name not in MAY_CHANGE_ON_RESUME}
        if HAS_EXTRAS:
            extras.fit_checkpoint(saved, self, changed, on_rank_zero)
        elif changed or saved["format"] != FORMAT or not saved["batching"].get("plain_order"):
            raise UserError(f"To resume, undo the changes {changed} (now, before), or {COPY_EXTRAS}")
        for name, part in self.parts.items():
            part.load_state_dict(saved.pop(name))
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name not in saved["frozen"])
        for name, module in self.model.named_modules():
            module.training = name not in saved["in_evaluation_mode"]
        return self.progress

    def save(self, name: str) -> None:
        self.check_replicas()
        checkpoint = self.header | {key: part.state_dict() for key, part in self.parts.items()}
        checkpoint["progress"] = vars(self.progress) | {"sums": dict(self.progress.sums.over_ranks())}
        checkpoint["frozen"] = [key for key, parameter in self.model.named_parameters() if not parameter.requires_grad]
        checkpoint["in_evaluation_mode"] = [key for key, module in self.model.named_modules() if not module.training]
        on_rank_zero(self.folder.save, name, checkpoint | {"format": FORMAT})
        self.saved_step[name], self.saved_at[name] = self.progress.step, time.monotonic()

    def check_replicas(self) -> None:
        """A forward pass that changes a weight, or a buffer that learns from the samples, makes the replicas drift."""
        first, *others = all_gather(checksums(self.model))
        if names := [name for name in self.finite_names if not math.isfinite(first.get(name, 0))]:
            raise FloatingPointError(f"{names[0]} is not finite. No checkpoint has this step. Lower --lr in a new run.")
        if names := sorted({name for x in others for name in differences(first, x) if not name.endswith(STATISTICS)}):
            fix = "Change it in after_step, or in before_step from context.data. --allow-local keeps rank 0's buffers."
            raise UserError(f"The replicas differ in {names[:5]}: each rank updates these differently. {fix}")

    def requests(self) -> list[float]:  # whether this rank was told to stop, and the age of last.pt by its clock
        return [job.is_signalled, time.monotonic() - self.saved_at["last.pt"]]

    def is_usable(self, result: Any, grad_norm: Tensor) -> bool:
        """Note the step's scores, and return whether the optimizer may step. Only here is the device waited for."""
        loss, items, stops, ages, norm = torch.cat([result.totals, grad_norm.to(result.totals)[None]]).tolist()
        self.must_stop, self.unsaved_seconds, is_finite = stops > 0, ages / job.size, math.isfinite(loss + norm)
        scaler, lr = self.parts["scaler"], self.parts["optimizer"].param_groups[0]["lr"]
        skipped = self.progress.skipped_in_a_row = 0 if is_finite else self.progress.skipped_in_a_row + 1
        if skipped:  # fp16 tries a lower loss scale, unless a bad sample is the likely cause: that would sink the scale
            scaler.set_backoff_factor(0.5 if math.isfinite(loss) and (scaler.get_scale() > 1 or skipped > 1) else 1.0)
        if skipped > (24 if scaler.is_enabled() else 0):
            raise FloatingPointError(f"Step {self.progress.step + 1} is not finite. Lower --lr, in a new run.")
        self.progress.sums.add(result.sums if math.isfinite(loss) else {}, "train/")
        if job.rank == 0:  # these are the same on every rank
            self.progress.sums.add({"train/grad_norm": (norm, 1)} if is_finite and items else {})
            self.progress.sums.add({"train/skipped": (not is_finite, 1)} if scaler.is_enabled() else {})
            self.progress.sums["train/lr"] = (0, 0) if lr is None else (float(lr), 1)
        return is_finite and items > 0

    def is_over(self) -> bool:
        counts = self.progress.step, self.progress.epoch, self.progress.validations_since_best
        limits = self.config.max_steps, self.config.epochs, self.config.patience
        return any(limit and count >= limit for count, limit in zip(counts, limits, strict=True))

    def validate_and_save(self, score: Callable[[str], Row]) -> None:
        """Each condition is the same on all ranks: a rank that skipped a collective would hang the others."""
        progress, config = self.progress, self.config
        step, ends_epoch = progress.step, progress.step_in_epoch == 0
        is_regular = ends_epoch and progress.epoch % config.validate_every == 0
        if config.validate_every_steps:
            is_regular = step % config.validate_every_steps == 0
        validates = progress.validated_step < step and (is_regular or self.is_over())
        must_save = self.must_stop or self.is_over() or step == 1 or step % (config.checkpoint_every or math.inf) == 0
        most_seconds = min(config.checkpoint_seconds, self.recent_seconds if validates or ends_epoch else math.inf)
        if self.saved_step["last.pt"] < step and (must_save or self.unsaved_seconds >= most_seconds):
            self.save("last.pt")  # before validation, which may fail
        if self.must_stop:
            raise InterruptedError(f"Stopped and saved at step {step}. To resume, add --out-dir {self.folder.path}")
        if validates and self.note_validation(self.log(score("val"))):
            self.save("best.pt")
        if validates and is_regular and self.is_over():  # an irregular validation leaves no trace in an extended run
            self.save("last.pt")
        if progress.logged_step < step and (ends_epoch or step % (config.log_every or math.inf) == 0):
            self.log({})

    def log(self, scores: Row) -> Row:
        progress = self.progress
        row = progress.rows.pop() if progress.logged_step == progress.step else {}
        row |= {"epoch": progress.latest_epoch() + 1, "step": progress.step} | progress.sums.means() | scores
        progress.log_size = on_rank_zero(self.folder.write_log, progress.log_size, [*progress.rows, row])
        progress.rows, progress.sums, progress.logged_step = [row], Sums(), progress.step
        return row

    def note_validation(self, row: Row) -> bool:  # whether it is the best so far
        progress, name = self.progress, self.config.best_by
        progress.validated_step = progress.step
        if name.startswith("val/") and not any(key.startswith("val") for key in row):  # then best.pt follows last.pt
            return self.saved_step["best.pt"] < self.saved_step["last.pt"] or progress.step_in_epoch > 0
        if not isinstance(row.get(name), float) or not math.isfinite(row[name]):
            advice = f"Fix that, or choose one of {[x for x in row if '/' in x]}; then start anew, or --accept-changes."
            raise UserError(f"--best-by {name} is {row.get(name, 'not logged')}, so best.pt cannot be chosen. {advice}")
        for plateau in (part for part in self.parts.values() if isinstance(part, ReduceLROnPlateau)):
            name_for_mode = {"min": "val/loss", "max": "val/accuracy"} | {self.config.best_mode: name}
            plateau.step(row[name_for_mode[plateau.mode]])
        sign = 1 if self.config.best_mode == "max" else -1
        progress.validations_since_best += 1
        if progress.best is None or sign * row[name] > sign * progress.best:
            progress.best, progress.validations_since_best = row[name], 0
        return progress.validations_since_best == 0

    def finish(self, score: Callable[[str], Row]) -> Row:
        best = on_rank_zero(self.folder.read, "best.pt")
        self.parts["model"].load_state_dict(best["model"])
        row, scores = best["progress"]["rows"][-1], score("test")
        if scores:
            rows = [*self.progress.rows, {"step": row["step"], **scores}]
            on_rank_zero(self.folder.write_log, self.progress.log_size, rows)
        say(f"Done. The weights and the log are in {self.folder.path}")
        return row | scores | {"out_dir": self.folder.path}


# Only rank 0 calls these methods, so the other nodes need not see the folder.
@dataclass
class RunFolder:
    path: Path

    def open(self) -> Row:
        self.path.mkdir(parents=True, exist_ok=True)
        found = [name for name in ("last.pt", "best.pt", "config.yaml", "metrics.jsonl") if (self.path / name).exists()]
        if found and "last.pt" not in found:
            raise UserError(f"A fresh start would overwrite {found[0]} in {self.path}. Pass another --out-dir.")
        return self.read("last.pt") if found else {}

    def read(self, name: str) -> Row:
        load = partial(torch.load, map_location="cpu", weights_only=True)  # so that the file cannot run code
        return extras.read_checkpoint(self.path / name) if HAS_EXTRAS else load(self.path / name)

    def save(self, name: str, checkpoint: Row) -> None:
        draft = self.path / f".{name}.draft"  # written aside and renamed, so a kill or a full disk leaves the old file
        with draft.open("wb") as file:
            torch.save(checkpoint, file)  # which also flushes it
            os.fsync(file.fileno())
        draft.replace(self.path / name)

    def write_log(self, start: int, rows: list[Row]) -> int:
        """The rows replace what comes after `start`, so a resumed run repeats none. Return where the last begins."""
        shown = {key: x for key, x in rows[-1].items() if not re.fullmatch("time/.*|train/(lr|grad_norm)", key)}
        text = "  ".join(f"{key} {x:.4g}" if type(x) is float else f"{key} {x!r:.60}" for key, x in shown.items())
        say("\n".join(re.findall(r"\S.{0,99}(?=  |$)|\S+", text)))  # in lines of at most 100 columns
        lines = [json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None)) + "\n" for row in rows]
        with (self.path / "metrics.jsonl").open("a") as file:
            start = file.truncate(min(start, file.tell()))
            file.writelines(lines)
        return start + len("".join(lines[:-1]))


# ---- Launching: from a launcher's variables to a process group that cannot hang in silence
LAUNCHERS = {"RANK": "WORLD_SIZE", "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE", "PMI_RANK": "PMI_SIZE"}
LAUNCHERS["SLURM_PROCID"] = "SLURM_STEP_NUM_TASKS"  # last, since torchrun and mpirun inherit Slurm's variables
job = SimpleNamespace(rank=0, local_rank=0, size=1, device=torch.device("cpu"), timeout=math.inf)  # see `distributed`


class UserError(Exception):
    """Its message says what to do, so it is shown without a traceback."""


@contextmanager
def distributed(device: str = "auto", timeout: float = 300) -> Iterator[torch.device]:
    """Join the other ranks, and yield this rank's device. One process gets a group too, so collectives always work."""
    job.rank, job.size, address, port = read_launcher(os.environ)
    job.timeout, job.seconds_left, job.started, job.is_signalled = timeout, math.inf, time.monotonic(), False
    job.lifeline, job.sent, closed = None, [], threading.Event()
    threading.Thread(target=watch_deadline, args=(threading.get_ident(), closed), daemon=True).start()
    with ExitStack() as job.cleanup:
        job.cleanup.callback(closed.set)
        try:
            if address == "127.0.0.1":  # nothing is authenticated, so stay off the network
                os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
            store = meet_other_ranks(address, port)
            job.device, backend = choose_device(device)
            limit = timedelta(seconds=min(2 * timeout + 10, 1e6))  # our deadline comes first, since it can say more
            dist.init_process_group(backend, store=store, rank=job.rank, world_size=job.size, timeout=limit)
            job.patient_group = dist.new_group(backend="gloo", timeout=timedelta(days=7))  # for rightly long waits
            say(f"{job.size} rank(s) on {job.device.type} over {backend}")
            for action in (dist.destroy_process_group, gc.collect, partial(delattr, job, "patient_group")):
                job.cleanup.callback(action)  # done last to first; while a group lives, its threads can abort the exit
            job.cleanup.callback(all_gather, None)  # no rank leaves before the others
            yield job.device
        except (Exception, SystemExit) as error:  # all ranks raise these two together, so that a sweep can go on:
            if job.size > 1 and type(error) not in (InterruptedError, FloatingPointError) and getattr(error, "code", 1):
                fail(explain(error))  # the others may be in a collective, so there is no orderly way out
            raise


# Schedulers give notice with a signal. Only note it, so that all ranks stop and save after the same step.
def catch_stop_signals() -> None:
    def note(*_: Any) -> None:
        job.is_signalled = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends the run at once

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        if threading.current_thread() is threading.main_thread() and signal.getsignal(number) != signal.SIG_IGN:
            restore = job.cleanup.callback(partial(signal.signal, number, signal.signal(number, note)))
            os.register_at_fork(after_in_child=restore)  # or a process pool could not end its workers


def read_launcher(env: Mapping[str, str]) -> tuple[int, int, str, int]:  # rank, size, and where the ranks meet
    name = next((name for name, size_name in LAUNCHERS.items() if name in env and size_name in env), "RANK")
    is_shell = name == "SLURM_PROCID" and "SLURM_PTY_PORT" in env  # `srun --pty bash`, whose other tasks never run this
    if is_shell or env.get(LAUNCHERS[name], "1" if name not in env else "") == "1":
        return 0, 1, "127.0.0.1", 0
    rank, size = int(env[name]), int(env[LAUNCHERS[name]])
    if name != "RANK":  # MPI and srun name no meeting place, so derive one that all ranks agree on
        nodes = env.get("SLURM_STEP_NODELIST", "") if env.get("SLURM_STEP_NUM_TASKS") == str(size) else ""
        first = re.sub(r"\[(\d+).*?\]", r"\1", nodes).split(",")[0]
        is_local = str(size) in map(env.get, ["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"]) or first == nodes != ""
        step = None if "OMPI" in name else env.get("SLURM_STEP_ID")  # of mpirun's ranks, only remote ones have it
        port = 20000 + seed_for(env.get("SLURM_JOB_ID"), step, env.get("PMIX_NAMESPACE")) % 10000
        env = {"MASTER_ADDR": "localhost" if is_local else first, "MASTER_PORT": str(port), **env}
    if not env.get("MASTER_ADDR") or not 0 <= rank < size:
        raise UserError(f"Rank {rank} of {size} cannot start. Set MASTER_ADDR to rank 0's host, and count from rank 0.")
    return rank, size, re.sub("^localhost$", "127.0.0.1", env["MASTER_ADDR"]), int(env["MASTER_PORT"])


def meet_other_ranks(address: str, port: int) -> dist.Store:  # it names missing ranks, unlike "1/2 clients joined"
    if torch.multiprocessing.parent_process() and "TORCHELASTIC_RUN_ID" in os.environ:
        raise UserError("mp.spawn ran inside torchrun, which starts the ranks itself. Remove it, and call main().")
    if port and job.rank == 0 and os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True" and not hasattr(job, "server"):
        # Unless torchrun serves it. The store has no authentication, so on one machine it listens on loopback alone.
        listener = socket.create_server((address if address == "127.0.0.1" else "", port)).detach()
        libuv = torch.__version__ >= "2.8"  # before that, it could not take over a socket
        job.server = dist.TCPStore(address, port, is_master=True, master_listen_fd=listener, use_libuv=libuv)
    if HAS_EXTRAS:
        job.lifeline = job.cleanup.enter_context(extras.Lifeline(job, address, port, fail))
    server = dist.TCPStore(address, port, timeout=timedelta(seconds=job.timeout)) if port else dist.HashStore()
    job.attempt = server.add(f"starts of {job.rank}", 1)
    store = dist.PrefixStore(str(job.attempt), server)  # keys outlive torchrun's restarts
    store.set(f"rank {job.rank}", getattr(job.lifeline, "node", socket.gethostname()))
    with suppress(RuntimeError):
        store.wait([f"rank {rank}" for rank in range(job.size)])
    hosts = [store.compare_set(f"rank {rank}", "?", "") for rank in range(job.size)]  # "?" comes back if it is absent
    if missing := [rank for rank, host in enumerate(hosts) if host == b"?"]:
        raise UserError(f"Gave up after {job.timeout:g} s; missing ranks: {missing}. Start them all with torchrun.")
    job.local_rank = hosts[: job.rank].count(hosts[job.rank])
    return store


def choose_device(wanted: str) -> tuple[torch.device, str]:
    kind = "cuda" if torch.cuda.is_available() else "cpu"  # ROCm and Hygon DCU answer as cuda too
    if hasattr(torch, "accelerator") and torch.accelerator.is_available():
        kind = str(torch.accelerator.current_accelerator())
    backend = dist.Backend.default_device_backend_map.get(kind, "gloo")
    has_backend = dist.is_backend_available(backend) and kind in dist.Backend.backend_capability.get(backend, [])
    kind = kind if has_backend or job.size == 1 else "cpu"  # MPS has no DDP
    if wanted not in ("auto", "cpu", kind):
        advice = "Pass --device auto, and choose particular GPUs with CUDA_VISIBLE_DEVICES. doctor.py says more."
        raise UserError(f"--device {wanted} cannot be used: torch offers {kind} to {job.size} rank(s). {advice}")
    if "cpu" in (wanted, kind):
        return torch.device("cpu"), "gloo"
    count, index = getattr(torch, kind).device_count(), int(os.environ.get("LOCAL_RANK", job.local_rank))
    if count == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:  # Slurm can give each rank its own "device 0"
        index = 0
    if index >= count:
        raise UserError(f"There are {count} {kind} device(s), and each rank needs one. Pass --nproc-per-node {count}.")
    if count > 1:
        getattr(torch, kind).set_device(index)
    return torch.device(kind, index), f"cpu:gloo,{kind}:{backend}" if has_backend else "gloo"


def watch_deadline(main_thread: int, closed: threading.Event) -> None:
    """Each step has a deadline. Loading, saving and metrics have none, since they may rightly take hours."""
    while not closed.wait(0.2):
        job.seconds_left -= 0.2  # counting, rather than reading a clock, forgives a job that was suspended
        if job.seconds_left < 0:
            stack = traceback.extract_stack(sys._current_frames()[main_thread])
            own = traceback.format_list([frame for frame in stack if "-packages" not in frame.filename][-3:])
            fail(f"No progress for {job.timeout:g} s. If a step is this slow, raise --timeout.\n{''.join(own)}")


def fail(message: str) -> None:  # it ends this rank, from any thread
    if job.lifeline:
        job.lifeline.tell_all_ranks(message)
    threading.Timer(1, os._exit, [1]).start()  # even if printing blocks; meanwhile the others say where they stand
    print(f"error on rank {job.rank}: {message}", file=sys.stderr, flush=True)
    threading.Event().wait()


def explain(error: BaseException) -> str:
    if isinstance(error, UserError | SystemExit | FloatingPointError | ArgumentError):
        return str(error)
    return extras.explain_error(error) if HAS_EXTRAS else "".join(traceback.format_exception(error))


def broadcast(value: Any, source: int = 0) -> Any:
    """One rank's plain values and tensors, on every rank. Torch's own object collectives would unpickle code too."""
    if job.size == 1:
        return value
    buffer = io.BytesIO()
    torch.save(value if job.rank == source else None, buffer)
    length = torch.tensor([buffer.tell()])
    dist.broadcast(length, source, job.patient_group)
    buffer.write(bytes(int(length) - buffer.tell()))  # on the other ranks, room for what comes
    content = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
    dist.broadcast(content, source, job.patient_group)
    job.sent = [*job.sent[-6:], length[:], content[:]]  # if gloo's thread frees them, a fork or the exit can hang
    buffer.seek(0)
    return value if job.rank == source else torch.load(buffer, map_location="cpu", weights_only=True)


def on_rank_zero(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it on rank 0, with no deadline, and give its result to all. Every rank must call this."""
    seconds_left, job.seconds_left = job.seconds_left, math.inf
    group, dist.group.WORLD = dist.group.WORLD, None  # or a library such as torchmetrics would wait for the others
    with ExitStack() as leaving:
        leaving.callback(setattr, dist.group, "WORLD", group)
        result = function(*arguments) if job.rank == 0 else None
    result, job.seconds_left = broadcast(result), seconds_left
    return result


def all_gather(value: Any) -> list[Any]:
    return [broadcast(value, source) for source in range(job.size)]


def say(text: str) -> None:
    if job.rank == 0:
        tqdm.write(text)
        sys.stdout.flush()


def seed_for(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "big")


def seed_everything(*key: object) -> None:
    """Seed from the work being done, not from the rank. Then a checkpoint needs no generator's state."""
    seed = seed_for(*key)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every kind of device, which is slow
    if job.device.type != "cpu":
        getattr(torch, job.device.type).manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


# ---- Reading the settings and the task
TASK_FUNCTIONS = """load_data build_model step describe metrics batch_loss before_step after_step prepare_data predict
    build_collate sample_weights sample_sizes sample_order build_optimizer build_scheduler load_inputs""".split()
RARE_FUNCTIONS = ("batch_loss", "after_step", "sample_weights", "sample_sizes", "sample_order")
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def read_settings(argv: Sequence[str], stored: Row | None = None) -> tuple[Any, Config, Any]:
    """The defaults, then config.yaml or a checkpoint's `stored` settings, then the flags."""
    argv = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]
    parser = ArgumentParser(add_help=False, allow_abbrev=False, argument_default=SUPPRESS, exit_on_error=False)
    add_flags(parser, Config)
    flags = vars(parser.parse_known_args(argv)[0])  # for now, only to find these two files:
    texts: Row = {x.stem: x for x in map(Path(__file__).with_name, ("task.py", "config.yaml")) if x.exists()}
    source = None if stored else convert("config", (texts | flags).get("config"), Path | None)
    with extras.checking_files(source, flags) if HAS_EXTRAS else nullcontext():
        # Values stay text, to be converted as flags are. YAML itself reads 1e-3 as text, 010 as 8 and no as false.
        in_file = yaml.load(source.read_bytes() if source else "", yaml.BaseLoader) or {}
        texts |= {name.replace("-", "_"): text for name, text in (stored or in_file).items()} | {"config": source}
        task = load_task(convert("task", (texts | flags).get("task"), Path | None))
    add_flags(parser, extras.checked_options(task.Options, Config, texts, argv) if HAS_EXTRAS else task.Options)
    parser.add_argument("-h", "--help", action="help")
    given, unknown = parser.parse_known_args(argv)
    texts |= vars(given)
    config, options = convert("", texts, Config), convert("", texts, task.Options)
    if unknown := unknown or [f"{name} in {source}" for name in texts if not stored]:
        raise UserError(f"Unknown setting {unknown[0]}. See --help" + ("." if HAS_EXTRAS else f", or {COPY_EXTRAS}"))
    if HAS_EXTRAS:
        extras.check_task(task, config, options)
    elif any(getattr(task, name) for name in RARE_FUNCTIONS) or config.schedule in ("wsd", "step", "plateau"):
        raise UserError(f"For this task or schedule, {COPY_EXTRAS}")
    elif task.build_scheduler and not config.scheduler_every:  # the extras can tell, by trying it
        raise UserError("Does the task's scheduler count steps or epochs? Pass --scheduler-every step, or epoch.")
    mode = config.best_mode or ("min" if config.best_by.endswith("loss") else "max")
    if not config.best_mode and not config.best_by.endswith(("loss", "accuracy")):
        raise UserError(f"Is a higher {config.best_by} better? Pass --best-mode max or --best-mode min.")
    return task, replace(config, best_mode=mode), options


def add_flags(parser: ArgumentParser, settings: type) -> None:
    source, group = "", parser.add_argument_group("The task's options")
    with suppress(OSError, TypeError):  # the class may have no source file
        source = "".join(map(inspect.getsource, settings.__mro__[:-1]))
    for name, kind in get_type_hints(settings).items():
        found = re.search(rf"^(?:    # (.*)\n)?    {name}: .*  # (.*)", source, re.MULTILINE) or ["", "", ""]
        group = parser.add_argument_group(found[1]) if found[1] else group  # a comment line is a heading
        flag, kinds = name.replace("_", "-"), (kind, *get_args(kind))
        how: Row = {"choices": list(map(str, kinds[1:]))} if get_origin(kind) is Literal else {}
        if any((get_origin(each) or each) in (list, tuple) for each in kinds):
            how = {"nargs": "*"}
        if bool in kinds:
            how = {"nargs": "?", "const": True}
            group.add_argument(f"--no-{flag}", dest=name, action="store_false")
        group.add_argument(f"--{flag}", help=found[2].replace("%", "%%"), **how)


def convert(name: str, text: Any, kind: Any) -> Any:
    if hasattr(kind, "__dataclass_fields__"):  # it takes its fields out of the dict of texts
        return kind(**{key: convert(key, text.pop(key), of) for key, of in get_type_hints(kind).items() if key in text})
    inner = [each for each in get_args(kind) if each not in (type(None), ...)]
    if type(None) in get_args(kind) or text is None:
        return None if str(text).lower() in ("", "~", "null", "none") else convert(name, text, inner[0])
    if (outer := get_origin(kind) or kind) in (list, tuple):
        items = text if isinstance(text, list) else [text]
        return outer(convert(name, item, each) for item, each in zip(items, cycle(inner or [str])))
    try:
        if kind is bool or inner:
            return BOOLEANS[str(text).lower()] if kind is bool else {str(each): each for each in inner}[str(text)]
        return Path(text).expanduser().absolute() if kind is Path else kind(str(text))
    except (KeyError, TypeError, ValueError):
        raise UserError(f"--{name.replace('_', '-')} takes one {inner or kind.__name__}, but got {text!r}.") from None


def load_task(path: Path | None) -> SimpleNamespace:
    module = sys.modules[__name__]
    if path:
        sys.path.insert(0, str(path.parent))  # for the files beside it, and for loader workers that import it anew
        spec: Any = importlib.util.spec_from_file_location(path.stem, path)
        module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    task: Row = {name: getattr(module, name) if callable(getattr(module, name, 0)) else None for name in TASK_FUNCTIONS}
    for name in ("step", "batch_loss", "metrics", "predict"):
        if task[name] and "context" not in inspect.signature(task[name]).parameters:
            task[name] = partial(lambda function, *arguments, context: function(*arguments), task[name])
    return SimpleNamespace(**task, Options=getattr(module, "Options", make_dataclass("Options", [])), module=module)


if __name__ == "__main__":
    try:
        main()
    except InterruptedError as stop:
        say(str(stop))
        sys.exit(75)  # "try again", for a scheduler
    except Exception as error:
        time.sleep(0 if os.getenv("LOCAL_RANK", "0") == "0" else 5)  # one rank speaks, and torchrun ends the rest
        sys.exit("Rank 0 says why." if job.rank and type(error) is FloatingPointError else f"error: {explain(error)}")
