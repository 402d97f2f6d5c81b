"""What may differ when a run resumes. The rest is refused by name, unless --accept-changes can make it take effect."""

from __future__ import annotations

import copy
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ddp_extras import UserError
from ddp_extras.checkpoints import Checkpoint
from ddp_extras.history import fit_the_end
from ddp_extras.notices import say
from ddp_extras.settings import MAY_CHANGE_ON_RESUME
from ddp_extras.settings_checks import defaults_of
from ddp_extras.weights import complete_weights, plain_name

Changes = dict[str, tuple[Any, ...]]  # now, and in the checkpoint
NEVER_CHANGE = r"batch_size|drop_last|optimizer|weight_decay_on|(optimized )?tensor \d+"  # saved state rests on them
DEVICE_CHOICES = ("fused", "foreach", "capturable")  # of an optimizer: they suit this device, not the checkpoint's
PLATEAU_COUNTERS = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter")


def note_defaults(run: Any, options: type) -> None:
    """Call it before the run resumes. It notes what a later resume needs to tell a deliberate change."""
    run.header["option_defaults"] = json.loads(json.dumps(defaults_of(options), default=str))
    run.header["built_groups"] = {name: group_settings(part) for name, part in parts_of(run, Optimizer).items()}
    run.header["settings"] |= {"config": None, "accept_changes": False}  # or the run's config.yaml would accept any
    run.header["changes"] = []


def fit_checkpoint(saved: Checkpoint, run: Any, changed: Changes, on_rank_zero: Callable[..., Any]) -> None:
    """Refuse what must not change. Then edit `saved` so that loading it into the run's parts keeps what may."""
    changed = all_changes(saved, run, {name: changed[name] for name in changed if name not in MAY_CHANGE_ON_RESUME})
    refuse_changes(saved, run, changed)
    record_changes(saved, run, changed)
    fit_progress(saved, run, changed)
    fit_model(saved, run)
    for name, optimizer in parts_of(run, Optimizer).items():
        if name in saved:
            fit_optimizer(saved, run, name, optimizer, changed)
    for name, part in run.parts.items():
        saved[name] = saved.get(name) or part.state_dict()
    fit_the_end(run, on_rank_zero, has_new_test=any(re.match(r"splits$|test\w* data", name) for name in changed))


def parts_of(run: Any, kind: type) -> dict[str, Any]:
    return {name: part for name, part in run.parts.items() if isinstance(part, kind)}


def all_changes(saved: Checkpoint, run: Any, changed: Changes) -> Changes:
    """train.py compares only the facts that both sides have, and as text, in which 1 is not 1.0."""
    settings, facts = run.header["settings"], run.header["facts"]
    changed = {name: pair for name, pair in changed.items() if settings.get(name, 0) != saved["settings"].get(name, 1)}
    changed["scheduler_every"] = tuple(each.get("scheduler_every") or "step" for each in (settings, saved["settings"]))
    changed = {name: pair for name, pair in changed.items() if len({plain_name(str(x)) for x in pair}) > 1}
    for name, default in run.header["option_defaults"].items():  # a new option counts as its default so far
        if name in facts and name not in saved["settings"] and settings[name] != default:
            changed[name] = settings[name], default
    for name in sorted(facts.keys() ^ saved["facts"].keys()):
        if re.fullmatch(r"tensor \d+", name):
            changed[name] = facts.get(name, "absent"), saved["facts"].get(name, "absent")
    ours, theirs = ({name for name in each if name.startswith("spec[")} for each in (facts, saved["facts"]))
    if ours != theirs and repr(run.header["spec"]) != repr(saved["spec"]):
        changed["spec"] = f"{run.header['spec']!r:.200}", f"{saved['spec']!r:.200}"
    built_by_settings = {"average", "unaveraged_model", *parts_of(run, LRScheduler)}
    return changed | dict.fromkeys(sorted(run.parts.keys() - saved.keys() - built_by_settings), ("new", "absent"))


def refuse_changes(saved: Checkpoint, run: Any, changed: Changes) -> None:
    fixed = [name for name in changed if re.fullmatch(NEVER_CHANGE, name)]
    fixed += ["schedule"] if "plateau" in changed.get("schedule", ()) else []
    if fixed or (changed and not run.config.accept_changes):
        names = [name for name in fixed if not name.startswith("optimized")] or fixed or list(changed)
        lines = [f"  {name}: {changed[name][0]} now, {changed[name][1]} in the checkpoint\n" for name in names[:5]]
        lines += [f"  and {len(names) - 5} more\n"] if len(names) > 5 else []
        advice = "" if fixed else "If it is deliberate, pass --accept-changes. "
        if names[0].startswith("optimized"):
            advice = "An optimizer's state goes by position. In a new run, build groups from lists, not from sets. "
        raise UserError(
            f"The run in {run.folder.path} cannot resume with a change in its settings, data or model:\n"
            f"{''.join(lines)}{advice}Undo the change, or pass a new --out-dir (with --init-from to keep the weights)."
        )
    total_steps, step = run.header["total_steps"], run.progress.step
    if "train data length" in changed and total_steps < step:
        raise UserError(f"With this data the run has {total_steps} steps, but {step} are done. Raise --epochs.")
    if total_steps < saved["total_steps"] and not run.config.accept_changes:
        raise UserError(
            f"This run is to last {saved['total_steps']} steps, not {total_steps}. "
            "Restore or raise --epochs and --max-steps, or pass --accept-changes."
        )


def record_changes(saved: Checkpoint, run: Any, changed: Changes) -> None:
    record = {name: [before, now] for name, (now, before) in changed.items()}
    run.header["changes"] = saved.get("changes", []) + ([{"step": run.progress.step, **record}] if record else [])
    if record:
        say("Accepted: " + "; ".join(f"{name} was {before}, and is {now}" for name, (before, now) in record.items()))
    before, now = saved["settings"]["micro_batch_size"], run.config.micro_batch_size
    if before != now:
        say(f"The micro-batch size goes from {before} to {now}, so random numbers change.")


def fit_progress(saved: Checkpoint, run: Any, changed: Changes) -> None:
    progress, scored_data = run.progress, run.config.best_by.partition("/")[0] + " data"
    if any(name in ("best_by", "best_mode") or name.startswith(scored_data) for name in changed):
        progress.best, progress.validations_since_best = None, 0  # earlier scores cannot be compared with new ones
        for name, plateau in parts_of(run, ReduceLROnPlateau).items():
            saved[name] = plateau.state_dict()
    steps, has_sample_order = run.header["epoch_steps"], saved["batching"].get("order_checksum")
    are_epochs_equal = steps and (not has_sample_order or run.header["total_steps"] == steps * run.config.epochs)
    if "train data length" in changed and are_epochs_equal:  # or the epochs and the schedule would end apart
        progress.epoch, progress.step_in_epoch = divmod(progress.step, steps)


def fit_model(saved: Checkpoint, run: Any) -> None:
    omitted = saved.get("omitted", {})
    run.saved_weights.remember(lambda name, _: name not in omitted)
    trained = saved.pop("unaveraged_model", saved["model"])  # --ema-decay may be new, or dropped
    weights = {"model": saved["model"], "unaveraged_model": trained} if "average" in run.parts else {"model": trained}
    for name in weights:
        saved[name] = complete_weights(run.model, weights[name], omitted)
    as_built = {
        "frozen": {name: not parameter.requires_grad for name, parameter in run.model.named_parameters()},
        "in_evaluation_mode": {name: not module.training for name, module in run.model.named_modules()},
    }
    for key, flags in as_built.items():
        stored = saved[key] if saved[key] is not None else [name for name in flags if flags[name]]
        plain = {plain_name(f"{name}.") for name in stored}
        saved[key] = {name for name in flags if plain_name(f"{name}.") in plain}


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{key: copy.deepcopy(group[key]) for key in group if key != "params"} for group in optimizer.param_groups]


def fit_optimizer(saved: Checkpoint, run: Any, name: str, optimizer: Optimizer, changed: Changes) -> None:
    """What the task or the settings now build otherwise than they did takes effect. The rest is as it was saved."""
    schedulers = {key: each for key, each in parts_of(run, LRScheduler).items() if each.optimizer is optimizer}
    lengths = saved["total_steps"], run.header["total_steps"]
    is_new_schedule = bool(changed) or lengths[0] != lengths[1] or not saved.keys() >= schedulers.keys()
    has_plateau = any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers.values())
    replays = bool(schedulers) and is_new_schedule and not has_plateau
    built = group_settings(optimizer)
    done = run.progress.epoch if run.header["settings"].get("scheduler_every") == "epoch" else run.progress.step
    for key, scheduler in schedulers.items() if is_new_schedule else ():
        stored = saved.get(key, {})
        calls = done if changed.keys() & {"scheduler_every", "train data length"} else stored.get("last_epoch", done)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            for _ in range(calls if replays else 0):
                scheduler.step()  # its saved state would bring back the old learning rate and length
        # A plateau's course cannot be replayed, so its counters are taken.
        saved[key] = scheduler.state_dict() | {x: stored[x] for x in PLATEAU_COUNTERS if x in stored and has_plateau}
    saved[name] = with_frozen_parameters(saved[name], optimizer)
    groups, built_before = saved[name]["param_groups"], saved.get("built_groups", {}).get(name, built)
    old_lr = groups[0].get("lr")
    for group, now, fresh, before in zip(groups, group_settings(optimizer), built, built_before, strict=False):
        renewed = {key: now[key] for key in now if now[key] != before.get(key) or key not in group}
        renewed |= {key: now[key] for key in (*DEVICE_CHOICES, *changed, *(["lr"] if replays else [])) if key in now}
        if schedulers and not replays:
            renewed["lr"] = group["lr"] * (fresh["lr"] / before["lr"]) if before["lr"] else group["lr"]
        group |= renewed
    for key in schedulers if is_new_schedule else ():
        saved[key]["_last_lr"] = [group["lr"] for group in groups]
    if name == "optimizer" and lengths[0] != lengths[1] and old_lr != groups[0].get("lr"):
        jump = f"the learning rate jumps from {old_lr:.3g} to {groups[0]['lr']:.3g}"
        say(f"The run goes from {lengths[0]} to {lengths[1]} steps: {jump}.")


def with_frozen_parameters(stored: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer that held only what trains may now hold the frozen parameters too."""
    parameters, (group, *others) = optimizer.param_groups[0]["params"], stored["param_groups"]
    places = [place for place, parameter in enumerate(parameters) if parameter.requires_grad]
    if others or len(group["params"]) != len(places):
        return stored
    state = {places[number]: state for number, state in stored["state"].items()}
    return stored | {"state": state, "param_groups": [group | {"params": list(range(len(parameters)))}]}
