"""Resuming: load a checkpoint into the state, and let deliberate changes take effect."""

from __future__ import annotations

from engine.base.errors import UserError, listed
from engine.run.agreement import Agreement
from engine.run.progress import Progress
from engine.run.state import RunState


def resume(state: RunState, agreement: Agreement, progress: Progress, total_steps: int) -> None:
    saved, agreement.saved = agreement.saved, None  # so that its memory is freed
    if saved is None:
        return
    changes, say = agreement.changes, agreement.world.say
    new_parts = [name for name in state.parts if name not in saved and name not in state.schedulers]
    if new_parts and not agreement.config.accept_changes:
        raise UserError(
            f"The checkpoint has no {listed(new_parts)}. To resume with that made anew, pass --accept-changes."
        )
    changes |= {name: ["absent", "new"] for name in new_parts}
    is_old_format = any(name not in saved for name in state.schedulers)
    has_new_length = total_steps != saved["total_steps"]
    state.load(saved, list(changes), has_new_schedule=bool(changes) or has_new_length or is_old_format)
    if changes:
        progress.changes.append({"step": progress.step, **changes})
        say("Accepted: " + "; ".join(f"{name} was {before}, and is {now}" for name, (before, now) in changes.items()))
    if any(name in ("best_by", "best_mode") or name.startswith("val data") for name in changes):
        progress.best = None  # earlier scores cannot be compared with those to come
        progress.validations_since_best = 0
    for name, optimizer in list(state.optimizers.items())[:1] if has_new_length else []:
        before, now = saved[name]["param_groups"][0]["lr"], optimizer.param_groups[0]["lr"]
        if before != now:
            lengths = f"from {saved['total_steps']} to {total_steps} steps"
            say(f"Extending the run {lengths}: the learning rate jumps from {before:.3g} to {now:.3g}.")
