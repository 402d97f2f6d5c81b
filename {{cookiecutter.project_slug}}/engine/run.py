"""A run: put its parts together, from a checkpoint if there is one, and write its state back."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from functools import reduce
from typing import Any, NoReturn

from torch import nn

from engine.agreement import agree, data_facts, model_facts, setting_facts
from engine.batches import Loader
from engine.checkpoints import RunFolder, read_checkpoint
from engine.data import Split, load_data, make_splits
from engine.devices import check_precision
from engine.errors import Stopped, UserError
from engine.progress import Plan, Progress, add_sums, means
from engine.reporting import Reporter
from engine.seeds import reseed
from engine.settings import Config, plain_settings
from engine.task import Task
from engine.trainer import Trainer
from engine.warmup import freeze_unreached, lazy_names, load_weights, warm_up
from engine.world import World


@dataclass
class Run:
    task: Task
    config: Config
    world: World
    model: nn.Module
    loaders: dict[str, Loader]
    plan: Plan
    progress: Progress
    trainer: Trainer
    folder: RunFolder
    reporter: Reporter
    constants: dict[str, Any]  # what every checkpoint of this launch holds


def prepare(task: Task, config: Config, options: Any, world: World) -> Run:
    """Load the data, build the model and restore the checkpoint, checking at each stage that all agree."""
    check_precision(config.precision, world.device)
    if config.task is None:
        world.say("Training a built-in demo. For your own data, write task.py (see `Task`), or pass --task FILE.")
    else:  # a misspelt optional function shows by its absence
        world.say(f"{config.task} defines {', '.join(f.name for f in fields(Task) if vars(task)[f.name] != f.default)}")
    folder = RunFolder(config, plain_settings(config, options), world)
    saved = folder.resume()
    facts = agree("settings", setting_facts(config, options), saved, world)
    default_micro_batch = choose_micro_batch_size(config, saved, world)

    data, spec = load_data(task, options, config.seed, world)
    splits, schema = make_splits(task, options, data, config, world)
    with world.watchdog.patience("checking data"):
        weights = task.sample_weights(data) if task.sample_weights else None
        loaders = {
            name: Loader(name, splits[name], config, world, weights if name == "train" else None) for name in data
        }
        found = data_facts(splits, spec, loaders["train"].sampler.weights, config.seed)
    facts |= agree("data", found, saved, world)

    model, unreached = build_model(task, config, options, spec, splits, saved, world)
    facts |= agree("model", model_facts(model), saved, world)
    plan = Plan(config, loaders["train"].sampler.epoch_steps)
    progress = Progress(**saved["progress"]) if saved else Progress()
    trainer = Trainer(model, task, options, plan, progress, world)
    if saved:
        load_weights(model, saved)
        trainer.load_optimizer(saved["optimizer"])
        continue_from(saved, plan, progress, world)
    world.say(f"{plan.total_steps} steps of {config.batch_size} samples, from step {progress.step}, in {folder.path}")
    constants = {
        "settings": plain_settings(config, options),
        "default_micro_batch": default_micro_batch,
        "total_steps": plan.total_steps,
        "spec": spec,
        "schema": schema,
        "unreached": unreached,
        "facts": facts,
    }
    reporter = Reporter(folder.path, plan, progress, loaders["train"], world)
    return Run(task, config, world, model, loaders, plan, progress, trainer, folder, reporter, constants)


def choose_micro_batch_size(config: Config, saved: Any, world: World) -> bool:
    """Fill in the size, and return whether it is a default rather than the user's choice."""
    default, share = config.micro_batch_size is None, math.ceil(config.batch_size / world.size)
    before = saved["settings"]["micro_batch_size"] if saved else None
    if config.micro_batch_size is None:
        default = saved["default_micro_batch"] if saved else True
        config.micro_batch_size = min(before or share, share) if default else before
    if before and before != config.micro_batch_size:
        world.say(f"The micro-batch size goes from {before} to {config.micro_batch_size}, so random draws change.")
    return default


def build_model(
    task: Task, config: Config, options: Any, spec: Any, splits: dict[str, Split], saved: Any, world: World
) -> tuple[nn.Module, list[str]]:
    """The model on its device with nothing lazy left, and the names of the tensors that no batch reached."""
    with world.watchdog.patience("building the model"):
        reseed(config.seed, "model", device=world.device)
        model = task.build_model(options, spec)
        if not isinstance(model, nn.Module):
            raise UserError(f"build_model must return a torch.nn.Module, not {type(model).__name__}.")
    warm_up(model.to(world.device), task.step, splits, config, world)
    unreached = lazy_names(model)
    if start := saved or read_checkpoint(config.init_from, world):
        unreached = [name for name in unreached if name in start["unreached"]]
        if not saved or unreached != lazy_names(model):
            load_weights(model, start)  # after the warm-up, or a lazy layer's first call could overwrite them
    if unreached:
        freeze_unreached(model, lazy_names(model))
        world.say(f"No batch reached these lazy tensors, so their layers are frozen: {', '.join(unreached)}")
    if config.sync_batchnorm and world.size > 1 and world.device.type != "cpu":
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    elif config.sync_batchnorm:
        world.say("--sync-batchnorm has no effect here: it needs several ranks on accelerators.")
    return model, unreached


def continue_from(saved: Any, plan: Plan, progress: Progress, world: World) -> None:
    if world.rank:
        progress.sums = {}  # rank 0 holds the total so far
    before, now = saved["total_steps"], plan.total_steps
    if now < before:
        raise UserError(f"This run is to last {before} steps, not {now}. Restore or raise --epochs and --max-steps.")
    old, new = (plan.config.lr * plan.rate_factor(progress.step, total) for total in (before, now))
    if old != new:
        world.say(
            f"Extending the run from {before} to {now} steps: the learning rate jumps from {old:.3g} to {new:.3g}."
        )


def pool_sums(run: Run) -> None:
    """Move every rank's sums to rank 0, so that a checkpoint holds no state of any other rank."""
    run.progress.sums = reduce(add_sums, run.world.gather(run.progress.sums), {})


def log_row(run: Run, scores: dict[str, float]) -> dict[str, Any]:
    plan, progress = run.plan, run.progress
    pool_sums(run)
    figures = means(progress.sums) | {"train/lr": run.trainer.optimizer.param_groups[0]["lr"]} | scores
    row = {"epoch": math.ceil(progress.step / plan.epoch_steps), "step": progress.step}
    row |= run.world.share(dict(sorted(figures.items(), key=lambda item: item[0].startswith("time/"))))
    # A row that only marked the end of a run gives way when the run is extended, unless its weights are the best.
    progress.rows = [r for r in progress.rows if plan.logs_at(r["step"]) or r["step"] == progress.best_step] + [row]
    if plan.logs_at(progress.step):
        progress.sums = {}
    return row


def save(run: Run, best: bool = False) -> None:
    pool_sums(run)
    if run.world.rank == 0:
        with run.world.watchdog.patience("saving"):
            state = {"model": run.model.state_dict(), "optimizer": run.trainer.optimizer.state_dict()}
            run.folder.save({**state, "progress": vars(run.progress), **run.constants}, best)


def save_and_stop(run: Run) -> NoReturn:
    save(run)
    raise Stopped(
        f"Stopped and saved at step {run.progress.step}. To resume, repeat the command with --out-dir {run.folder.path}"
    )


def is_finished(run: Run) -> bool:
    """Only the log can tell whether the test is done, since testing never changes last.pt."""
    trained = run.plan.is_over(run.progress) and not run.plan.needs_row(run.progress)
    return trained and run.folder.logged_rows() >= len(run.progress.rows) + ("test" in run.loaders)
