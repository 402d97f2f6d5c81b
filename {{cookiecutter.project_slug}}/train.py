"""Train a task with DistributedDataParallel. Any number of processes computes one process's gradient.

    python train.py                                  one process, on an accelerator if there is one
    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py
    python train.py --task my_task.py --help         every setting

The task (task.py) gives the data, the model and the loss. This recipe is yours to edit: it runs on every rank, with the
random generators seeded alike. Run `make smoke` afterwards.

Dropout's draws and BatchNorm's statistics follow the micro-batch, whose default size follows the ranks, and Adam
amplifies rounding. For the same bits on any number of processes, pass --deterministic.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from engine.batches.loaders import training_loader
from engine.batches.sampler import ExactSampler, MicroBatch
from engine.gradients.objective import Objective, Wrapped, with_dense_gradients
from engine.gradients.tally import Tally
from engine.launch.devices import autocast
from engine.launch.world import World
from engine.model.averaging import MovingAverage
from engine.model.optimizers import (
    can_fuse,
    checked_optimizers,
    checked_scheduler,
    decay_groups,
    plateau_schedulers,
    rate_factor,
    rate_used,
    sets_its_own_rate,
)
from engine.run.progress import StepResult
from engine.run.run import Run
from engine.run.starting import new_model, open_run, warm_up
from engine.settings.reading import read_settings
from engine.settings.values import Amount, Count, Free, Limit, Share, Whole


@dataclass(frozen=True)
class Config:
    """Each field is a flag and a key of config.yaml, and its comment is its help. A plain `float` will do for yours.

    A Count is an int from 1, a Whole one from 0, and an Amount, Limit or Share a float from 0.
    A Free setting may change when a run resumes.
    """

    task: Free[Path | None] = None  # the task file (task.py beside train.py)
    config: Free[Path | None] = None  # the settings file (config.yaml beside train.py)
    out_dir: Free[Path | None] = None  # the run's folder; a checkpoint in it is resumed (new, in runs/)
    init_from: Free[Path | None] = None  # a checkpoint or state dict whose weights start a new run
    init_partial: Free[bool] = False  # skip and list the tensors of --init-from that do not fit
    accept_changes: Free[bool] = False  # resume although settings or data have changed, and record that

    epochs: Free[Count] = 10  # passes over the training data
    max_steps: Free[Count | None] = None  # end after this many steps, if that comes first
    max_hours: Free[Limit | None] = None  # save and stop after this long, to be resumed
    batch_size: Count = 64  # samples per optimizer step, over all ranks
    micro_batch_size: Free[Count | None] = None  # samples per forward pass (the batch / ranks)
    micro_batch_budget: Free[Limit | None] = None  # largest size of a forward pass: padded tokens, or nodes and edges
    shuffle: bool = True  # a new order each epoch
    drop_last: bool = False  # leave out each epoch's last, short batch
    skip_bad_steps: Free[Whole] = 0  # how many steps to leave out whose samples are unreadable or not finite

    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"  # unless the task builds its own
    lr: Amount = 1e-3  # peak learning rate
    momentum: Amount = 0.0  # for sgd
    weight_decay: Amount = 0.0  # as the optimizer applies it
    weight_decay_on: Literal["all", "matrices"] = "all"  # matrices leaves out norms and biases
    clip_norm: Limit | None = None  # largest norm of the whole gradient
    ema_decay: Share | None = None  # validate and predict with a moving average of the weights

    schedule: Literal["cosine", "linear", "wsd", "constant", "step", "plateau"] = "cosine"  # the rate after warm-up
    warmup_steps: Whole = 0  # steps over which the rate rises to --lr
    min_lr: Amount = 0.0  # the rate that a schedule ends at, or never falls below
    decay_every: Count = 10  # step: epochs between drops; plateau: validations with no gain that are borne
    decay_factor: Amount = 0.1  # what each drop multiplies the rate by

    validate_every: Count = 1  # epochs between validations
    validate_every_steps: Count | None = None  # steps between validations, in place of epochs
    best_by: str = "val/loss"  # the logged score that picks best.pt
    best_mode: Literal["min", "max"] | None = None  # which way is better (known for loss and accuracy)
    patience: Count | None = None  # end after this many validations with no new best
    log_every: Free[Count | None] = None  # steps between rows of the log, besides each epoch's
    checkpoint_every: Free[Whole | None] = None  # steps between checkpoints, besides each epoch's
    keep: Free[Whole] = 0  # how many of the newest checkpoints to keep as step-N.pt
    save_trained_only: Free[bool] = False  # leave frozen weights that build_model gives out of checkpoints

    seed: Whole = 0  # of every random draw
    deterministic: bool = False  # the same bits on any number of processes, at some cost in speed
    allow_local: Free[bool] = False  # accept a loss or buffers that depend on how the batch is cut
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"  # of the forward pass
    tf32: bool | None = None  # TF32 on NVIDIA GPUs (torch's choice: in convolutions only)
    sync_batchnorm: bool = False  # BatchNorm over all ranks
    compile: Free[bool] = False  # torch.compile the training step
    device: Free[str] = "auto"  # auto, or a device type such as cpu or cuda
    workers: Free[Whole] = 0  # loader processes per rank
    pack_gb: Free[Limit] = 2.0  # largest split of in-memory graphs to copy for fast batching
    timeout: Free[Limit] = 300.0  # seconds without progress before the run gives up


def main(argv: Sequence[str] | None = None) -> None:
    # The launcher starts this file once for each rank, and sets RANK, WORLD_SIZE and LOCAL_RANK. Never spawn here too.
    # Inside this block, a failure or a hang on any rank ends all of them, with one message.
    with World() as world:
        task, config, options = read_settings(Config, argv, home=Path(__file__).parent)
        # Take device LOCAL_RANK, or the CPU if there is no accelerator, and call init_process_group with its backend.
        world.join(config.device, config.timeout)
        # Load the data, rank 0 first since it may download, and find the checkpoint if the folder holds one.
        train(open_run(task, config, options, world))


def train(run: Run) -> None:
    task, world = run.task, run.world
    config: Config = run.config

    # A DistributedSampler that never pads: the stock one repeats samples to make the ranks even, which skews means.
    sampler = ExactSampler(run.data.splits["train"], config, world)
    loader = training_loader(sampler, world)

    model = new_model(task, run.options, run.data.spec, config.seed, world).to(world.device)
    # Lazy layers get their shapes from a few forward passes. DDP and the optimizer need them.
    warm_up(model, run)

    # DDP must see every forward pass, so it wraps a module that runs the task's step on the model.
    ddp: Wrapped = Objective(model, task.step, run, task.batch_loss)
    if world.size > 1 and not config.deterministic:  # which adds the gradients up itself, in float64
        # A rare branch or relation is unused on some ranks. Without the search, they would wait for its gradient.
        ddp = DistributedDataParallel(ddp, find_unused_parameters=True, gradient_as_bucket_view=True)

    optimizers = build_optimizers(model, run)  # usually one
    schedulers = [scheduler for optimizer in optimizers for scheduler in build_schedulers(optimizer, run)]
    scaler = GradScaler(world.device.type, enabled=config.precision == "fp16")  # or small gradients round to zero
    average = MovingAverage(model, config.ema_decay) if config.ema_decay else None  # torch's AveragedModel
    scored = average.module if average else model

    # Whatever has a state_dict can be saved: add your own. The model is the plain one, so its keys have no "module.".
    state = {"model": model, "optimizer": optimizers, "scheduler": schedulers, "scaler": scaler, "average": average}
    run.restore(state)
    run.try_validation(scored)  # fail now, rather than after the first epoch
    if run.due.row:  # the run was stopped between a step and its validation
        validate_and_save(run, scored, schedulers)

    for epoch in run.epochs():
        sampler.set_epoch(epoch)  # or every epoch has the same order
        for micro_batches in run.steps(loader):  # this rank's share of one batch; a resumed run starts mid-epoch
            result = compute_gradients(ddp, micro_batches, scaler, run)  # no_sync, autocast and backward: see below
            # .grad is now the same on every rank, so all take the same step, and the replicas stay equal.
            if result.is_usable:  # not if fp16 overflowed, or the batch has no item
                if config.clip_norm:
                    torch.nn.utils.clip_grad_norm_(with_dense_gradients(ddp), config.clip_norm)
                for optimizer in optimizers:
                    optimizer.step()
                if average:
                    average.update_parameters(model)
            rate = rate_used(optimizers, schedulers)
            for scheduler in schedulers:
                if not isinstance(scheduler, ReduceLROnPlateau):  # that one steps on scores
                    scheduler.step()
            run.count_step(result, rate)
            validate_and_save(run, scored, schedulers)

    run.finish(scored)  # test the best weights


def compute_gradients(ddp: Wrapped, micro_batches: list[MicroBatch], scaler: GradScaler, run: Run) -> StepResult:
    """A collective. Replace .grad by the true gradient of the whole batch's mean loss. It may be called again."""
    tally = Tally(ddp, micro_batches)
    # All ranks have equally many micro-batches: one with too little work repeats one, at weight zero.
    for micro in micro_batches:
        # Gradients add up locally, and DDP all-reduces them in the last backward. no_sync must enclose forward too.
        with nullcontext() if micro.is_last else ddp.no_sync():
            with autocast(run.config.precision, run.world.device):
                loss_sum = ddp(micro, tally)
            # Not this micro-batch's own mean: a mean of means is wrong when they have unequal numbers of items.
            # So all divide by one number, a rank's expected share of the items, and DDP averages over the ranks.
            loss = loss_sum / tally.expected_items
            scaler.scale(loss).backward()
    # Count the items of all ranks, correct the gradient to that count, and unscale it. This waits for the device.
    return tally.finish(scaler)


def validate_and_save(run: Run, model: nn.Module, schedulers: list[LRScheduler]) -> None:
    """A collective. Each condition is the same on all ranks: one that skipped a collective would hang the others."""
    if run.stop_requested:  # a signal reached some rank, and the wish travelled with this step's counts
        run.save_and_stop()
    # Evaluation uses the plain model. The ranks' shares are uneven, so through DDP they would wait for each other.
    scores = run.evaluate(model, "val") if run.due.validation else {}
    is_best = False
    if run.due.row:
        row = run.log(scores)  # rank 0 prints it, and writes it to metrics.jsonl
        score = run.score_of(row)
        if score is not None:
            is_best = run.update_best(score)
            for scheduler in schedulers:
                if isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step(score)
    if run.due.save:
        run.save(best=is_best)  # rank 0 writes aside and then renames, so a kill never leaves half a checkpoint


def build_optimizers(model: nn.Module, run: Run) -> list[Optimizer]:
    config: Config = run.config
    if run.task.build_optimizer:
        return checked_optimizers(run.task.build_optimizer(model, run.settings))
    groups = decay_groups(model, config)
    if config.optimizer == "sgd":  # not fused, which fails when a parameter's first gradient comes late
        return [SGD(groups, config.lr, config.momentum, weight_decay=config.weight_decay)]
    adam = AdamW if config.optimizer == "adamw" else Adam
    return [adam(groups, config.lr, weight_decay=config.weight_decay, fused=can_fuse(model))]


def build_schedulers(optimizer: Optimizer, run: Run) -> list[LRScheduler]:
    """They count optimizer steps, of which a run has equally many on any number of ranks."""
    config: Config = run.config
    if run.task.build_scheduler:
        return [checked_scheduler(run.task.build_scheduler(optimizer, run.settings), optimizer)]
    if sets_its_own_rate(optimizer):
        return []
    if config.schedule == "plateau":
        return plateau_schedulers(optimizer, config)
    factor = partial(rate_factor, config=config, total_steps=run.total_steps, epoch_steps=run.epoch_steps)
    return [LambdaLR(optimizer, factor)]


if __name__ == "__main__":
    main()
