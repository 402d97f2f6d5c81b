"""Which extra each setting brings in: for the model, before its optimizer is built, and then for the run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ddp_extras import averaging, batchnorm, cpu_tuning, exact_sums, guards, history, weights


def adapt_model(objective: Any, config: Any, job: Any, on_rank_zero: Any, is_new_run: bool) -> dict[str, Any]:
    """Return what checkpoints must remember."""
    if config.tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32
    remembered = weights.start_weights(objective.model, config, is_new_run, on_rank_zero)
    if config.sync_batchnorm or any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in objective.modules()):
        objective.step = batchnorm.share_batchnorm(objective.model, objective.step, config.sync_batchnorm)
    if config.deterministic:
        exact_sums.make_deterministic(objective, config.allow_local, job.cleanup)
    return remembered


def adapt_run(run: Any, task: Any, objective: Any, splits: Any, job: Any, all_gather: Callable[[Any], Any]) -> None:
    if run.config.ema_decay:
        averaging.add_average(run, run.config.ema_decay)
    history.add_history(run, objective, job)
    guards.add_guards(run, task, objective, splits, job, all_gather)
    job.cleanup.enter_context(cpu_tuning.tuned_for_cpu(job.device, all_gather))
