"""Starting: find the run's folder, load the data and ready the model, checking at each stage that all agree."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from engine.base.errors import UserError, listed
from engine.base.seeds import reseed
from engine.batches.loaders import warm_up_batches
from engine.batches.loading import TaskData, load_task_data
from engine.batches.sampler import steps_per_epoch
from engine.batches.splits import Split
from engine.launch.devices import set_arithmetic
from engine.launch.world import World
from engine.model.lazy import call_lazy_layers, settle_lazy_layers
from engine.model.modes import enter_training_mode
from engine.model.sync_batchnorm import share_batchnorm
from engine.model.weights import frozen_checksums, load_weights, load_what_fits
from engine.run.agreement import Agreement, data_facts
from engine.run.checkpoints import Checkpoint, read_checkpoint, read_weights
from engine.run.folder import RunFolder, default_folder
from engine.run.progress import Progress
from engine.run.run import Run
from engine.settings.reading import settings_summary
from engine.settings.task import Context, Task, task_summary
from engine.settings.values import Settings, plain_settings

FIXED_PARTS = 8  # of a batch, where its cut must not follow the ranks


def open_run(task: Task, config: Settings, options: Any, world: World) -> Run:
    """A collective. The run's `config` has the folder and the micro-batch size filled in."""
    set_arithmetic(config, world.device, world.cleanup)
    world.say(task_summary(task))
    world.say(settings_summary(config, options))
    path = Path(world.share(str(config.out_dir or default_folder(plain_settings(config, options), world))))
    config = replace(config, out_dir=path)
    folder = RunFolder(path, config.keep, world)
    resumes = world.share(world.rank == 0 and folder.holds_checkpoint())
    saved = read_checkpoint(path / "last.pt", world) if resumes else None
    agreement = Agreement(saved, config, world)
    agreement.on_settings(options)

    scans = saved["scans"] if saved and not config.accept_changes else {}
    data = load_task_data(task, options, config, world, saved["schemas"] if saved else {}, scans)
    if isinstance(data.spec, dict) and isinstance(data.spec.get("summary"), str):
        world.say(data.spec["summary"])
    train, is_old_run = data.splits["train"], bool(saved and saved["samples_as_in_format_1"])
    choose_sampling(train, task, config, is_old_run)
    is_default = config.micro_batch_size is None and (saved is None or saved["default_micro_batch"])
    config = replace(config, micro_batch_size=choose_micro_batch_size(config, data, saved, world))
    with world.watchdog.patience("checking data"):
        facts = data_facts(data, config)
    agreement.on_data(facts)

    epoch_steps = steps_per_epoch(train, config)
    total_steps = count_steps(config, epoch_steps, saved)
    progress = Progress(**saved["progress"]) if saved else Progress()
    if epoch_steps and progress.step_in_epoch >= epoch_steps:  # samples were removed, with --accept-changes
        progress.epoch, progress.step_in_epoch = progress.epoch + 1, 0
    task.context = Context(total_steps=total_steps, options=options, spec=data.spec, out_dir=path)
    constants = {
        "settings": plain_settings(replace(config, config=None, accept_changes=False), options),
        "default_micro_batch": is_default,
        "total_steps": total_steps,
        "spec": data.spec,
        "schemas": data.schemas,
        "scans": data.scans,
        "samples_as_in_format_1": is_old_run,
        "facts": agreement.facts,
    }
    run = Run(task, config, options, world, data, folder, agreement, progress, total_steps, epoch_steps, constants)
    if not run.has_score and config.schedule == "plateau":
        raise UserError("--schedule plateau needs a score. Add a val split, or pass --best-by train/loss.")
    return run


def choose_sampling(train: Split, task: Task, config: Settings, is_old_run: bool) -> None:
    """A run that began in checkpoint format 1 keeps its order and its cut, on which its random draws depend."""
    train.lists_its_order = is_old_run
    train.keeps_order = task.batch_loss is not None or (is_old_run and not train.is_padded)
    if config.micro_batch_budget and train.sizes is None:
        raise UserError("--micro-batch-budget needs the samples' sizes. Give the task sample_sizes(data, split).")
    if config.shuffle and train.is_in_time_order:
        raise UserError("The train data is events in time order, which shuffling would lose. Pass --no-shuffle.")


def choose_micro_batch_size(config: Settings, data: TaskData, saved: Checkpoint | None, world: World) -> int:
    before = saved["settings"]["micro_batch_size"] if saved else None
    has_lanes = any(split.has_lanes for split in data.splits.values())
    if config.micro_batch_size:
        size = config.micro_batch_size
    elif has_lanes or config.deterministic:
        size = before or max(3, math.ceil(config.batch_size / FIXED_PARTS))  # from 3, no part has a lone sample
    elif saved and not saved["default_micro_batch"]:
        size = before
    else:
        size = min(before or math.inf, math.ceil(config.batch_size / world.size))
    if before and before != size and data.splits["train"].has_lanes:
        raise UserError(f"The stream's lanes were cut for --micro-batch-size {before}, so this run must keep it.")
    if before and before != size:
        world.say(f"The micro-batch size goes from {before} to {size}, so random draws change.")
    parts = math.ceil(min(config.batch_size, data.splits["train"].length or math.inf) / size)
    if parts < world.size:
        world.say(f"A step has {parts} micro-batch(es), so {world.size - parts} rank(s) will never have work.")
    return int(size)


def count_steps(config: Settings, epoch_steps: int | None, saved: Checkpoint | None) -> int:
    if epoch_steps is None and config.max_steps is None:
        raise UserError("The train stream has no length, so the schedule has no end. Pass --max-steps.")
    if epoch_steps is None and config.schedule == "step":
        raise UserError("--schedule step counts epochs, and the train stream has no length. Choose another schedule.")
    total = int(min(config.epochs * (epoch_steps or math.inf), config.max_steps or math.inf))
    if saved and total < saved["total_steps"] and not config.accept_changes:
        raise UserError(
            f"This run is to last {saved['total_steps']} steps, not {total}. "
            "Restore or raise --epochs and --max-steps, or pass --accept-changes."
        )
    return total


def new_model(task: Task, options: Any, spec: Any, seed: int, world: World) -> nn.Module:
    """The task's model, with the same first weights on every rank and device."""
    with world.watchdog.patience("building the model"):
        reseed(seed, "model", device=world.device)
        model = task.build_model(options, spec)
    if not isinstance(model, nn.Module):
        raise UserError(f"build_model must return a torch.nn.Module, not {type(model).__name__}.")
    return model


def warm_up(model: nn.Module, run: Run) -> None:
    """A collective. Give lazy layers their shapes, apply --init-from and --sync-batchnorm, and enter training mode."""
    task, config, world, saved = run.task, run.config, run.world, run.agreement.saved

    def call(split: str, batch: Any) -> None:
        task.context = replace(task.context, split=split)
        task.step(model, batch)

    start = read_weights(config.init_from, world) if config.init_from and not saved else None
    call_lazy_layers(model, call, warm_up_batches(run.data.splits, config), config, world)
    unreached = run.constants["unreached"] = settle_lazy_layers(model, saved or start)
    if unreached:
        world.say(f"No batch reached these lazy tensors, so their layers are frozen: {', '.join(unreached)}")
    if config.save_trained_only:
        run.as_built = frozen_checksums(model)
    if start and config.init_partial:
        world.say(load_what_fits(model, start["model"]))
    elif start:
        load_weights(model, start["model"], start["omitted"])
    share_batchnorm(model, every_layer=config.sync_batchnorm)
    run.kept_in_eval = enter_training_mode(model)
    if run.kept_in_eval:
        world.say(f"These parts came in evaluation mode, and stay so: {listed(run.kept_in_eval)}")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("The model has no parameter to train. Keep its layers in attributes or in nn.ModuleDict.")
    run.agreement.on_model(model)
