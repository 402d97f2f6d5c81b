"""Which extra each setting brings in: for the model, before its optimizer is built, and then for the run."""

from __future__ import annotations

import fcntl
import random
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ddp_extras import (
    UserError,
    after_step,
    averaging,
    batch_loss,
    batchnorm,
    changes,
    cpu_tuning,
    devices,
    exact_sums,
    guards,
    history,
    lifeline,
    odd_gradients,
    schedules,
    task_checks,
    weights,
)
from ddp_extras.splits import extend_splits


def extend(splits: Any, task: Any, data: Any, config: Any, *more: Any) -> dict[str, Any]:
    """Let build_model download, and extend the splits. The arguments and the result are those of extend_splits."""
    build_model, (*_, all_gather, seed_everything, job) = task.build_model, more

    def build(*arguments: Any) -> Any:
        seed_everything(config.seed, "model")
        return build_model(*arguments)

    task.build_model = lambda *given: task_checks.build_despite_download(partial(build, *given), job.rank, all_gather)
    return extend_splits(splits, task, data, config, *more)


def adapt_model(objective: Any, config: Any, job: Any, on_rank_zero: Any, is_new_run: bool) -> dict[str, Any]:
    """Return what checkpoints must remember."""
    devices.check_float64(job.device, config)
    if job.size > 1 and job.device.type != "cpu":
        connect_devices(job)
    if config.tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32
    if config.compile:
        objective.step = partial(compiled_for_training, torch.compile(objective.step), objective.step)
    remembered = weights.start_weights(objective.model, config, is_new_run, on_rank_zero)
    if config.sync_batchnorm or any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in objective.modules()):
        objective.step = batchnorm.share_batchnorm(objective.model, objective.step, config.sync_batchnorm)
    if config.deterministic:
        exact_sums.make_deterministic(objective, config.allow_local, job.cleanup)
    return remembered


def adapt_run(run: Any, task: Any, objective: Any, splits: Any, job: Any, all_gather: Callable[[Any], Any]) -> None:
    seed_everything = splits["train"].seed_everything
    if task.batch_loss:
        objective.batch_loss = batch_loss.WholeBatchLoss(task.batch_loss, objective, seed_everything)
    if task.after_step:
        task.after_step = after_step.AfterStep(task.after_step, objective, seed_everything)
    schedules.check_schedulers(run, is_tasks_own=bool(task.build_scheduler))
    devices.check_devices(job.device, run.config.device, run.config.precision, all_gather)
    lifeline.lift_torch_timeout()
    if run.config.ema_decay:
        averaging.add_average(run, run.config.ema_decay)
    odd_gradients.allow_odd_gradients(run, objective)
    odd_gradients.hide_caches(objective)
    if run.config.max_hours is not None:
        stop_at(job.started + 3600 * run.config.max_hours, run)
    changes.note_defaults(run, task.Options)
    history.add_history(run, objective, job)
    guards.add_guards(run, task, objective, splits, job, all_gather)
    job.cleanup.enter_context(cpu_tuning.tuned_for_cpu(job.device, all_gather))


def compiled_for_training(compiled: Any, plain: Any, model: Any, batch: Any, context: Any) -> Any:
    return (compiled if context.split == "train" else plain)(model, batch, context=context)


def connect_devices(job: Any) -> None:
    """NCCL connects in its first collective, and may hang there. In DDP's constructor, nothing would say why."""
    torch.distributed.all_reduce(torch.ones(1), group=job.patient_group)  # until every rank has built its model
    advice = "Set NCCL_DEBUG=INFO for the cause, and try NCCL_SOCKET_IFNAME or NCCL_P2P_DISABLE=1."
    deadline = threading.Timer(job.timeout, job.lifeline.fail, [f"No progress in connecting the devices. {advice}"])
    deadline.start()
    try:
        probe = torch.ones(1, device=job.device)
        torch.distributed.all_reduce(probe)
        probe.item()  # this waits for the device
    finally:
        deadline.cancel()


def has_drawn(reseed: Callable[[], None]) -> bool:
    """Whether random numbers were drawn since `reseed` was last called."""

    def next_numbers() -> tuple[Any, ...]:
        numpy = sys.modules.get("numpy")
        return torch.rand(()).item(), random.random(), numpy and numpy.random.random()

    found = next_numbers()
    reseed()
    return found != next_numbers()


def stop_at(deadline: float, run: Any) -> None:
    own_requests = run.requests

    def requests() -> list[float]:
        stop, unsaved_seconds = own_requests()
        return [stop or time.monotonic() > deadline, unsaved_seconds]

    run.requests = requests


def decay_groups(parameters: list[Any], config: Any) -> list[dict[str, Any]]:
    if config.weight_decay_on == "all":
        return [{"params": parameters}]
    matrices = [parameter for parameter in parameters if parameter.dim() >= 2]
    norms_and_biases = [parameter for parameter in parameters if parameter.dim() < 2]
    return [{"params": matrices}, {"params": norms_and_biases, "weight_decay": 0.0}]


def claim_folder(new: str, config: Any, options: Any, job: Any) -> str:
    """On rank 0. Lock the run's folder against other jobs, and return the name to use if there is no --out-dir."""
    attempt = vars(job).setdefault("first_attempt", job.attempt)  # a sweep's later trials are no restarts
    new = history.keep_over_restarts(new, config, options, attempt)
    folder = config.out_dir or Path(new).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = job.cleanup.enter_context((folder / ".lock").open("a"))
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}. Pass another --out-dir.") from None
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the system releases it, however the job ends
    except (BlockingIOError, PermissionError):
        raise UserError(f"Another job is running in {folder}. End it, or pass another --out-dir.") from None
    except OSError:
        print(f"{folder} cannot be locked. Take care to run only one job in it.", flush=True)
    return new
