"""Agreement: every rank, and a resumed run, must have the same settings, data and model."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from engine.base.errors import UserError
from engine.base.walk import named_leaves
from engine.batches.fingerprints import digest_leaves, is_same_fact, summed_digests
from engine.batches.loaders import split_facts
from engine.batches.loading import TaskData
from engine.launch.world import World
from engine.model.lazy import named_tensors
from engine.run.checkpoints import Checkpoint
from engine.settings.values import Settings, all_settings, flag, free_names, plain_defaults, plain_value

Facts = dict[str, Any]
NEVER_CHANGE = ("batch_size", "drop_last", "optimizer", "weight_decay_on", "schedule")  # stored state rests on them


def setting_fact(value: Any) -> str:
    """Paths are left out: files may move, and their content shows in the data's fingerprint. 1.0 is the same as 1."""
    return "a path" if isinstance(value, Path) else re.sub(r"\.0\b(?!')", "", repr(plain_value(value)))


def setting_facts(config: Settings, options: Any) -> Facts:
    return {name: setting_fact(value) for name, value in all_settings(config, options).items()}


def value_fact(value: Any) -> Any:
    return tuple(summed_digests(digest_leaves(value)).values()) if isinstance(value, Tensor) else value


def spec_facts(spec: Any) -> Facts:
    return {name: value_fact(leaf) for name, leaf in named_leaves(spec, "spec")}


def data_facts(data: TaskData, config: Settings) -> Facts:
    facts: Facts = {"splits": list(data.splits)}
    for name, split in data.splits.items():
        facts |= {f"{name} data {key}": value for key, value in split_facts(split, config).items()}
    weights = data.splits["train"].weights
    facts["sample weights"] = None if weights is None else value_fact(weights / weights.mean())
    return facts | spec_facts(data.spec)


def model_facts(model: nn.Module) -> Facts:
    """In order, because DDP matches tensors by position."""
    facts = {}
    for number, (name, tensor) in enumerate(named_tensors(model).items()):
        frozen = "" if tensor.requires_grad else " frozen"
        facts[f"model tensor {number}"] = f"{name} {list(tensor.shape)}{frozen}"
    return facts


def differing(ours: Facts, theirs: Facts) -> list[str]:
    return [name for name in ours | theirs if not is_same_fact(ours.get(name), theirs.get(name))]


def both_sides(names: list[str], ours: Facts, theirs: Facts, we: str, they: str) -> str:
    lines = [f"\n  {name}: {ours.get(name)} {we}, {theirs.get(name)} {they}" for name in names[:5]]
    rest = f"\n  and {len(names) - 5} more" if len(names) > 5 else ""
    return "".join(lines) + rest


class Agreement:
    """Its methods are collectives. Each compares facts with rank 0's, and with those of the checkpoint that resumes."""

    def __init__(self, saved: Checkpoint | None, config: Settings, world: World) -> None:
        self.saved, self.config, self.world = saved, config, world
        self.facts: dict[str, Facts] = {}  # for the next checkpoint
        self.changes: dict[str, list[Any]] = {}  # that --accept-changes let through: before and now

    def on_settings(self, options: Any) -> None:
        facts, free = setting_facts(self.config, options), free_names(type(self.config))
        self.between_ranks("settings", facts)
        self.facts["settings"] = facts = {name: fact for name, fact in facts.items() if name not in free}
        if not self.saved:
            return
        defaults = plain_defaults(self.config, options)
        has_default_path = {
            name for name, value in all_settings(self.config, options).items() if str(value) == defaults[name]
        }
        new_fields = {name: facts[name] if name in has_default_path else setting_fact(defaults[name]) for name in facts}
        before = {name: self.saved["facts"]["settings"].get(name, new_fields[name]) for name in facts}
        fixed = [name for name in differing(facts, before) if name in NEVER_CHANGE]
        if fixed == ["schedule"] and "'plateau'" not in (facts["schedule"], before["schedule"]):
            fixed = []
        self.with_checkpoint("settings", before, may_change=not fixed)

    def on_data(self, facts: Facts) -> None:
        self.between_ranks("data", facts)
        self.facts["data"] = facts
        if self.saved:
            before = self.saved["facts"]["data"]
            if self.saved.get("upgraded_from") == 1:  # its fingerprints were of another kind
                before = {name: facts[name] for name in facts if not name.startswith("spec")} | before
                before |= spec_facts(self.saved["spec"])
            self.with_checkpoint("data", before, may_change=True)

    def on_model(self, model: nn.Module) -> None:
        self.facts["model"] = model_facts(model)
        self.between_ranks("model", self.facts["model"])
        if self.saved:
            self.with_checkpoint("model", self.saved["facts"]["model"], may_change=False)

    def between_ranks(self, topic: str, facts: Facts) -> None:
        theirs = self.world.share(facts)
        if names := differing(facts, theirs):
            sides = both_sides(names, facts, theirs, f"on rank {self.world.rank}", "on rank 0")
            raise UserError(
                f"Ranks disagree on the {topic}:{sides}\n"
                "Give all the same flags and files, seed private generators, and sort sets and folder listings."
            )

    def with_checkpoint(self, topic: str, before: Facts, may_change: bool) -> None:
        facts = self.facts[topic]
        names = differing(facts, before)
        if names and not (may_change and self.config.accept_changes):
            on_purpose = f"If it is deliberate, pass {flag('accept_changes')}. " if may_change else ""
            raise UserError(
                f"The run in {self.config.out_dir} cannot resume with a change in the {topic}:"
                f"{both_sides(names, facts, before, 'now', 'in the checkpoint')}\n"
                f"{on_purpose}Undo the change, or pass a new --out-dir (with --init-from to keep the weights)."
            )
        self.changes |= {name: [before.get(name), facts.get(name)] for name in names}
