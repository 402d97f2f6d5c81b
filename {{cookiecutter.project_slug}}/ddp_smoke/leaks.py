"""Whether validation or test samples are in the training data too."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

import torch
from torch.utils.data import Subset

from ddp_smoke import Failure, NotChecked
from ddp_smoke.launching import Lab
from ddp_smoke.slices import Split
from ddp_smoke.tensors import identity, named_leaves, reseed

HELD_SAMPLES, TRAIN_SAMPLES, SECONDS = 100, 100_000, 3


def separate_splits(lab: Lab) -> str:
    splits = lab.trained().splits
    if len(splits) == 1:
        raise NotChecked("there is only a train split")
    findings = [compare_splits(splits["train"], splits[name]) for name in ("val", "test") if name in splits]
    return "; ".join(findings)


def leak(share: str, held: Split) -> Failure:
    return Failure(f"{share} of the {held.name} samples are in train too.\nLikely cause: load_data's split.")


def under_subsets(dataset: Any) -> tuple[Any, torch.Tensor | None]:
    """The dataset under any Subsets, and which of its rows they select."""
    if type(dataset) is not Subset:
        return dataset, None
    base, rows = under_subsets(dataset.dataset)
    chosen = torch.as_tensor(dataset.indices, dtype=torch.long)
    return base, chosen % len(base) if rows is None else rows[chosen]


def compare_splits(train: Split, held: Split) -> str:
    (base, rows), (other_base, other_rows) = under_subsets(train.dataset), under_subsets(held.dataset)
    if rows is not None and other_rows is not None and is_same_source(base, other_base):
        if shared := int(torch.isin(other_rows, rows).sum()):
            raise leak(str(shared), held)
        return f"{held.name} and train are disjoint subsets"
    if train.length == 1 and held.length == 1 and identity(train.dataset[0]) == identity(held.dataset[0]):
        return compare_masks(train.dataset[0], held)
    return compare_contents(train, held)


def is_same_source(one: Any, other: Any) -> bool:
    """As two ImageFolders of one folder are, whatever their transforms."""

    def source(dataset: Any) -> dict[str, Any]:
        held = {name: value for name, value in getattr(dataset, "__dict__", {}).items() if "transform" not in name}
        return {name: value[:1000] if isinstance(value, list | torch.Tensor) else value for name, value in held.items()}

    is_alike = type(one) is type(other) and len(one) == len(other) and bool(source(one))
    return one is other or (is_alike and identity(source(one)) == identity(source(other)))


def compare_masks(graph: Any, held: Split) -> str:
    """One graph for all splits."""
    leaves = dict(named_leaves(graph))
    pairs = [
        (mask, leaves.get(name.replace("train_mask", f"{held.name}_mask")))
        for name, mask in leaves.items()
        if "train_mask" in name
    ]
    if not pairs or any(other is None or mask.dtype != torch.bool for mask, other in pairs):
        raise NotChecked(f"train and {held.name} are the same single sample, which the task must split itself")
    if shared := sum(int((mask & other).sum()) for mask, other in pairs):
        raise leak(str(shared), held)
    return f"{held.name}_mask and train_mask are disjoint"


def compare_contents(train: Split, held: Split) -> str:
    seen: dict[int, Any] = {}
    counts: Counter[int] = Counter()
    deadline = time.monotonic() + SECONDS
    for sample in train.some_samples(TRAIN_SAMPLES):
        key = identity(sample)
        seen[key] = sample if train.collate else None
        counts[key] += 1
        if time.monotonic() > deadline:
            break
    picks = [(identity(sample), sample) for sample in held.some_samples(HELD_SAMPLES)]
    twins = sum(key in seen and is_same_batch(train, seen[key], held, sample) for key, sample in picks)
    natural_share = sum(count for count in counts.values() if count > 1) / counts.total()
    if twins / len(picks) > 0.05 + 2 * natural_share:
        raise leak(f"{twins / len(picks):.0%}", held)
    if is_random(train) or is_random(held) or transforms(train.dataset) != transforms(held.dataset):
        raise NotChecked(f"train and {held.name} samples are transformed in other ways, so copies would not look alike")
    if twins:
        return f"{twins} of {len(picks)} {held.name} samples are in train too, which its own duplicates may explain"
    return f"none of {len(picks)} {held.name} samples equals one of {counts.total()} train samples"


def is_same_batch(train: Split, trained: Any, held: Split, sample: Any) -> bool:
    """Samples may be mere numbers, which each split's own collate function looks up."""
    if not train.collate or not held.collate or not isinstance(sample, int | str):
        return True
    batches = []
    for split, each in ((train, trained), (held, sample)):
        reseed(0)
        batches.append(identity(split.batch_of([each])))
    return batches[0] == batches[1]


def is_random(split: Split) -> bool:
    readings = []
    for seed in range(2) if not split.is_stream else []:
        reseed(seed)
        readings.append(identity(list(split.some_samples(8))))
    return len(set(readings)) > 1


def transforms(dataset: Any) -> list[Any]:
    """The functions that a dataset and those that it wraps hold."""
    held = getattr(dataset, "__dict__", {})
    own = [
        value for name, value in held.items() if callable(value) and not isinstance(value, type) and "load" not in name
    ]
    described = [repr(value) if "0x" not in repr(value) else getattr(value, "__code__", type(value)) for value in own]
    return described + [found for name in ("dataset", "subset") if name in held for found in transforms(held[name])]
