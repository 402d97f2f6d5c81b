"""The state: whatever the recipe asks to have saved. Each part has state_dict() and load_state_dict()."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel

from engine.base.errors import UserError
from engine.model.buffers import Buffers
from engine.model.weights import load_weights
from engine.run.checkpoints import Checkpoint

RESERVED_NAMES = {
    *("format", "progress", "settings", "default_micro_batch", "total_steps", "spec", "schemas", "scans", "facts"),
    *("unreached", "omitted", "flags", "built_groups", "unaveraged_model", "samples_as_in_format_1", "upgraded_from"),
}
DEVICE_CHOICES = ("fused", "foreach", "capturable")  # of an optimizer: they suit this device, not the checkpoint's


class Flags(NamedTuple):
    """What no state dict holds, though a run may change it."""

    trains: list[bool]  # of each parameter
    is_training: list[bool]  # of each module


class RunState:
    def __init__(self, state: dict[str, Any]) -> None:
        self.parts = named_parts(state)
        self.model: nn.Module = self.parts["model"]
        self.average = self.parts["average"] if isinstance(self.parts.get("average"), AveragedModel) else None
        self.optimizers = self.parts_of_kind(Optimizer)
        self.schedulers = self.parts_of_kind(LRScheduler)
        self.built_groups = {name: group_settings(optimizer) for name, optimizer in self.optimizers.items()}
        self.models = nn.ModuleDict(self.parts_of_kind(nn.Module))
        self.parameters = dict(self.models.named_parameters())
        self.modules = dict(self.models.named_modules())
        self.small_buffers = Buffers(self.models, small=True)

    def parts_of_kind(self, kind: type) -> dict[str, Any]:
        return {name: part for name, part in self.parts.items() if isinstance(part, kind)}

    def flags(self) -> Flags:
        trains = [parameter.requires_grad for parameter in self.parameters.values()]
        return Flags(trains, [module.training for module in self.modules.values()])

    def dump(self, flags: Flags, buffers: dict[str, Tensor], omitted: dict[str, Tensor]) -> Checkpoint:
        """`buffers` take the place of the present ones."""
        saved = {name: part.state_dict() for name, part in self.parts.items()}
        for name, value in buffers.items():
            part, _, key = name.partition(".")
            saved[part][key] = value
        if self.average:  # "model" is always what was scored
            saved["unaveraged_model"], saved["model"] = saved["model"], self.average.module.state_dict()
            saved["average"] = {"n_averaged": self.average.n_averaged}
        for name in omitted:
            saved["model"].pop(name, None)
            saved.get("unaveraged_model", {}).pop(name, None)
        saved["flags"] = {
            "trains": dict(zip(self.parameters, flags.trains, strict=True)),
            "is_training": dict(zip(self.modules, flags.is_training, strict=True)),
        }
        return saved | {"omitted": omitted, "built_groups": self.built_groups}

    def load(self, saved: Checkpoint, changed_settings: list[str], has_new_schedule: bool) -> None:
        load_weights(self.model, saved.get("unaveraged_model") or saved["model"], saved["omitted"])
        if self.average and "unaveraged_model" in saved:
            load_weights(self.average.module, saved["model"], saved["omitted"])
            self.average.n_averaged.copy_(saved["average"]["n_averaged"])
        for name, part in self.parts.items():
            if name in self.optimizers and name in saved:
                self.load_optimizer(name, saved, changed_settings, has_new_schedule)
            elif part not in (self.model, self.average) and name not in self.schedulers and saved.get(name):
                part.load_state_dict(saved[name])
        for name, trains in saved["flags"]["trains"].items() if saved["flags"] else []:
            if name in self.parameters:
                self.parameters[name].requires_grad_(trains)
        for name, is_training in saved["flags"]["is_training"].items() if saved["flags"] else []:
            if name in self.modules:
                self.modules[name].training = is_training

    def load_optimizer(self, name: str, saved: Checkpoint, changed_settings: list[str], has_new_schedule: bool) -> None:
        """What the builders now set otherwise than they did takes effect, and the rest is as it was saved."""
        optimizer, stored = self.optimizers[name], saved[name]
        if saved.get("upgraded_from") == 1:
            stored = with_frozen_parameters(stored, optimizer)
        schedulers = {key: each for key, each in self.schedulers.items() if each.optimizer is optimizer}
        replays = has_new_schedule and not any(isinstance(each, ReduceLROnPlateau) for each in schedulers.values())
        now = self.built_groups[name]
        groups = []
        for group, fresh, before in zip(
            stored["param_groups"], now, saved["built_groups"].get(name, now), strict=False
        ):
            renewed = [
                key for key in fresh if fresh[key] != before.get(key) or key in (*DEVICE_CHOICES, *changed_settings)
            ]
            groups.append(fresh | group | {key: fresh[key] for key in renewed})
            if replays or not schedulers:
                groups[-1]["lr"] = fresh["lr"] if schedulers or "lr" in renewed else group["lr"]
            elif before["lr"]:
                groups[-1]["lr"] = group["lr"] * (fresh["lr"] / before["lr"])
        optimizer.load_state_dict(stored | {"param_groups": groups})
        for key, scheduler in schedulers.items():
            if replays:
                replay(scheduler, saved.get(key, {}).get("last_epoch", saved["progress"]["step"]))
            else:
                load_scheduler(scheduler, saved.get(key, {}), has_new_schedule)


def named_parts(state: dict[str, Any]) -> dict[str, Any]:
    """A list's parts are called name, name_2 and so on. None is left out."""
    parts = {}
    for name, value in state.items():
        for number, part in enumerate(value if isinstance(value, list) else [value], 1):
            if part is not None:
                parts[name if number == 1 else f"{name}_{number}"] = part
    for name, part in parts.items():
        if name in RESERVED_NAMES:
            raise UserError(f"A checkpoint has a '{name}' of its own. Give that part of the state another name.")
        if not hasattr(part, "state_dict") or not hasattr(part, "load_state_dict"):
            kind = type(part).__name__
            raise UserError(f"The state's '{name}' is a {kind}. To be saved, it needs state_dict and load_state_dict.")
    return parts


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    def kept(value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) else value  # schedulers change such a rate in place

    return [{key: kept(value) for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


def with_frozen_parameters(stored: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """In format 1, the default optimizer held only the parameters that trained."""
    parameters = optimizer.param_groups[0]["params"]
    if len(stored["param_groups"][0]["params"]) == len(parameters):
        return stored
    places = [place for place, parameter in enumerate(parameters) if parameter.requires_grad]
    group = stored["param_groups"][0] | {"params": list(range(len(parameters)))}
    return {"state": {places[number]: state for number, state in stored["state"].items()}, "param_groups": [group]}


def replay(scheduler: LRScheduler, steps: int) -> None:
    """Loading a scheduler's state would bring back the old rate and length with it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped
        for _ in range(steps):
            scheduler.step()


def load_scheduler(scheduler: LRScheduler, stored: dict[str, Any], keep_settings: bool) -> None:
    if keep_settings:  # a plateau's course cannot be replayed, so only its counters are taken
        counters = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter")
        stored = scheduler.state_dict() | {key: stored[key] for key in counters if key in stored}
        stored["_last_lr"] = [group["lr"] for group in scheduler.optimizer.param_groups]
    scheduler.load_state_dict(stored)
