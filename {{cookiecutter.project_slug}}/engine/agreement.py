"""Agreement: every rank, and a resumed run, must have the same settings, data and model."""

from __future__ import annotations

import math
import re
import zlib
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from engine.data import Split
from engine.errors import UserError
from engine.seeds import reseed
from engine.settings import Config, plain_settings
from engine.warmup import named_tensors
from engine.world import World

Facts = dict[str, Any]


def setting_facts(config: Config, options: Any) -> Facts:
    """Paths are left out: files may move, and their content shows in the data's fingerprint."""
    paths = [name for name, value in (vars(config) | vars(options)).items() if isinstance(value, Path)]
    texts = {name: re.sub(r"\.0\b(?!')", "", repr(value)) for name, value in plain_settings(config, options).items()}
    return texts | dict.fromkeys(paths, "a path")


def digest(value: Any) -> tuple[int, float, float, int]:
    """A checksum of what is exact, a projection and a square sum of what is rounded, and the work that they took."""
    exact, projection, squares, work = 0, 0.0, 0.0, 0
    for leaf in pytree.tree_leaves(
        [item.to_dict() if hasattr(item, "to_dict") else item for item in pytree.tree_leaves(value)]
    ):
        work += max(leaf.numel(), 2000) if isinstance(leaf, Tensor) else 50
        if isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_complex():
            flat, waves = leaf.detach().cpu().flatten(), torch.arange(work, work + leaf.numel())
            if leaf.is_floating_point():
                flat = flat.double().nan_to_num(0, 0, 0)
                projection, squares = projection + float(flat @ waves.double().sin()), squares + float(flat @ flat)
            leaf = str((leaf.shape, leaf.is_floating_point() or int((flat.long() * waves * waves).sum())))
        if isinstance(leaf, str | int):
            exact = zlib.crc32(ascii(leaf).encode(), exact)
    return exact, projection, squares, work


def fingerprint(split: Split, seed: int) -> Facts:
    """Of evenly spread samples. Floats are summed, not hashed: their last bits vary with the CPU and its threads."""
    length = len(split.dataset)
    count = min(length, 8192 if split.in_memory else 32)
    picks = (torch.randperm(count, generator=torch.Generator().manual_seed(0)) * length // count).tolist()

    def sample(start: int) -> tuple[int, float, float, int]:
        reseed(seed, "fingerprint", start)
        return digest(split.fetch(picks[start : 4 * start + 8]))

    digests: list[tuple[int, float, float, int]] = []
    start = 0
    while start < count and sum(work for *_, work in digests) < 1_000_000:
        digests.append(sample(start))
        if split.draws and digests[-1] != sample(start):  # random on every access, from a generator of its own
            return {"length": length}
        start = 4 * start + 8
    exact, projection, squares, _ = map(sum, zip(*digests, strict=True))
    return {"length": length, "checksum": exact, "norm": squares**0.5, "projection": projection / (squares**0.5 or 1)}


def data_facts(splits: dict[str, Split], spec: Any, weights: Any, seed: int) -> Facts:
    facts: Facts = {"splits": list(splits)}
    for name, split in splits.items():
        facts |= {f"{name} data {key}": value for key, value in fingerprint(split, seed).items()}
    facts["sample weights"] = None if weights is None else digest(weights / weights.norm())[1]
    leaves = pytree.tree_flatten_with_path(spec)[0]
    return facts | {
        f"spec{pytree.keystr(path)}": digest(leaf)[:3] if isinstance(leaf, Tensor) else leaf for path, leaf in leaves
    }


def model_facts(model: nn.Module) -> Facts:
    """In order, because DDP matches tensors by position."""
    shapes = (f"{name} {list(t.shape)}{' frozen' * (not t.requires_grad)}" for name, t in named_tensors(model).items())
    return {f"model tensor {number}": text for number, text in enumerate(shapes)}


def is_same(one: Any, other: Any) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return all(map(is_same, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-5, abs_tol=1e-5) or str(one) == str(other)
    return bool(one == other)


def differences(ours: Facts, theirs: Facts, we: str, they: str) -> str:
    names = [name for name in ours | theirs if not is_same(ours.get(name), theirs.get(name))]
    lines = [f"\n  {name}: {ours.get(name)} {we}, {theirs.get(name)} {they}" for name in names[:5]]
    return "".join(lines) + f"\n  and {len(names) - 5} more" * (len(names) > 5)


def agree(topic: str, facts: Facts, saved: dict[str, Any] | None, world: World) -> dict[str, Facts]:
    """Compare the facts with rank 0's and with the checkpoint's, and return them for the next checkpoint."""
    if found := differences(facts, world.share(facts), f"on rank {world.rank}", "on rank 0"):
        raise UserError(
            f"Ranks disagree on the {topic}:{found}\n"
            "Give all the same flags and files, seed private generators, and sort sets and folder listings."
        )
    if topic == "settings":
        free = [f.name for f in fields(Config) if f.metadata["free"]]
        facts = {name: value for name, value in facts.items() if name not in free}
    if saved and (found := differences(facts, saved["facts"][topic], "now", "in the checkpoint")):
        raise UserError(
            f"The run in {saved['settings']['out_dir']} cannot resume with a change in the {topic}:{found}\n"
            "Undo the change, or pass a new --out-dir (with --init-from to keep the weights)."
        )
    return {topic: facts}
