"""Samples that cannot be read, or whose loss is not finite: name them, and with --skip-bad-steps skip their steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import chain, compress
from typing import Any

import torch

from ddp_extras import UserError
from ddp_extras.buffers import copies_of, saved_buffers
from ddp_extras.notices import listed


class BadSteps:
    def __init__(self, run: Any, objective: Any, all_gather: Callable[[Any], list[Any]]) -> None:
        self.run, self.objective, self.all_gather = run, objective, all_gather
        self.losses: list[tuple[Any, Any]] = []  # this step's micro-batches' samples and losses
        self.read_errors: list[str] = []  # of all ranks, in this step
        self.buffers: dict[str, torch.Tensor] = {}  # as they were before this step
        self.split = "train"  # whose losses are kept
        run.header["bad_steps"] = 0  # skipped so far; checkpoints hold the header
        run.resume = partial(self.resume, run.resume)
        objective.outputs = partial(self.outputs, objective.outputs)
        run.is_usable = partial(self.is_usable, run.is_usable)
        if run.config.skip_bad_steps:  # only batch_loss gets a step's micro-batches before its first forward pass
            whole_batch, objective.batch_loss = objective.batch_loss, partial(self.outputs_for, objective.batch_loss)
            objective.batch_loss.scores = whole_batch and whole_batch.scores

    def resume(self, resume: Callable[[Any], Any], saved: dict[str, Any]) -> Any:
        self.run.header["bad_steps"] = saved.get("bad_steps", 0)
        return resume(saved)

    def may_skip(self) -> bool:
        return bool(self.run.header["bad_steps"] < self.run.config.skip_bad_steps)

    def skipping_flag(self) -> str:
        return f"--skip-bad-steps {self.run.header['bad_steps'] + 100}"

    def begin_step(self) -> None:
        self.losses = []
        if self.may_skip() or self.run.parts["scaler"].is_enabled():
            self.buffers = copies_of(saved_buffers(self.run.model))

    def outputs_for(self, whole_batch: Any, micro_batches: list[Any], context: Any) -> Any:
        """If one rank cannot read its samples, none may call step, which could wait in a collective."""
        own = [str(micro.batch) for micro in micro_batches if isinstance(micro.batch, UserError)]
        self.read_errors = list(chain(*self.all_gather(own))) if self.may_skip() else []
        if self.read_errors:
            return self.not_a_number
        return whole_batch(micro_batches, context) if whole_batch else self.objective.outputs

    def not_a_number(self, micro: Any, context: Any) -> dict[str, Any]:
        loss = torch.full([micro.size], math.nan, device=self.objective.device)
        needs_gradient = self.run.parts["scaler"].is_enabled()  # the scaler refuses a step that has none
        return {"loss": loss + 0 * self.objective.trained[-1].sum() if needs_gradient else loss}

    def outputs(self, compute: Callable[..., Any], micro: Any, context: Any) -> Any:
        if isinstance(micro.batch, UserError):  # the train split hands it over in place of a batch
            raise UserError(f"{micro.batch} Fix it, or pass {self.skipping_flag()} to leave out such steps.")
        outputs = compute(micro, context)
        if context.split == self.split and "loss" in outputs and not micro.is_repeat:
            self.losses.append((micro.samples, outputs["loss"].detach()))
        return outputs

    def is_usable(self, judge: Callable[..., bool], result: Any, grad_norm: torch.Tensor) -> bool:
        run, is_bad, is_logged = self.run, bool(self.read_errors), self.run.parts["scaler"].is_enabled()
        try:
            is_usable = judge(result, grad_norm)
        except Exception:
            if math.isfinite(float(result.totals[0]) + float(grad_norm)):
                raise
            is_usable, is_bad, is_logged = False, True, False
        if is_bad:
            self.skip_or_refuse(result)
        if is_bad or not (is_usable or result.totals[0].isfinite()):  # or BatchNorm's statistics would stay NaN
            for name, buffer in saved_buffers(run.model).items():
                buffer.data = self.buffers.get(name, buffer.data)
        if run.config.skip_bad_steps and not is_logged:
            run.progress.sums.add({"train/skipped": (is_bad, 1)})
        return is_usable

    def skip_or_refuse(self, result: Any) -> None:
        step = self.run.progress.step + 1
        cause = self.read_errors[0].splitlines()[-1] if self.read_errors else self.what_is_not_finite(result, step)
        if not self.may_skip():
            raise (UserError if self.read_errors else FloatingPointError)(
                f"{cause} No checkpoint has this step. Look for bad samples, log(0) or sqrt(0). "
                f"To go on, pass {self.skipping_flag()}, or a lower --lr with --accept-changes."
            ) from None
        self.run.header["bad_steps"] += 1
        if torch.distributed.get_rank() == 0:
            print(f"Skipping step {step}. {cause}", flush=True)

    def what_is_not_finite(self, result: Any, step: int) -> str:
        shares = self.all_gather(self.culprits())
        ranks = list(compress(range(len(shares)), shares))
        what = "The gradient" if result.totals[0].isfinite() else "The loss"
        if not ranks:  # no single sample is to blame
            shares = self.all_gather([sample for micro in result.micro_batches for sample in micro.samples])
        where = f" on rank {listed(ranks)}" if ranks else ""
        samples = listed(sorted(set(chain(*shares))), most=64)
        return f"{what}{where} is not finite in step {step}" + (f", for train sample {samples}." if samples else ".")

    def culprits(self) -> list[int]:
        """The samples whose loss is not finite or, if that cannot be told, all of their micro-batch."""
        found: list[int] = []
        for samples, loss in self.losses:
            is_bad = loss.isfinite().logical_not()
            if is_bad.any():
                has_rows = loss.dim() > 0 and len(loss) == len(samples)
                found += compress(samples, is_bad.reshape(len(loss), -1).any(1).tolist()) if has_rows else samples
        return list(map(int, found))

    def checked_scores(self, score: Callable[[str], Any], kind: str) -> Any:
        scores, best_by = score(kind), self.run.config.best_by
        if not isinstance(scores.get(best_by), float) or math.isfinite(scores[best_by]):
            return scores
        self.losses, self.split = [], best_by.partition("/")[0]
        if not math.isfinite(scores.get(f"{self.split}/loss", 0)):
            score(kind)  # again, since keeping every loss the first time would cost all runs
        samples = listed(sorted(chain(*self.all_gather(self.culprits()))), most=64)
        cause = f" The loss of {self.split} sample {samples} is not finite." if samples else ""
        raise FloatingPointError(
            f"{best_by} is {scores[best_by]}, so best.pt cannot be chosen.{cause} "
            "Fix that, or choose another --best-by; then resume with --accept-changes."
        )
