"""Whether validation or test samples are in the training data too."""

from __future__ import annotations

import operator
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import Subset

from ddp_extras.indices import chosen_rows, under_subsets
from ddp_extras.workers import leaves
from ddp_smoke import Failure, NotChecked
from ddp_smoke.launching import Lab
from ddp_smoke.slices import Split
from ddp_smoke.tensors import identity
from train import seed_everything

HELD_SAMPLES, TRAIN_SAMPLES, LINKS, SECONDS = 100, 100_000, 200_000, 3


def separate_splits(lab: Lab) -> str:
    splits = lab.trained().splits
    if len(splits) == 1:
        raise NotChecked("there is only a train split")
    findings, reasons = [], []
    for name in (name for name in splits if name != "train"):
        try:
            findings.append(compare_splits(splits["train"], splits[name]))
        except NotChecked as reason:
            reasons.append(str(reason))
    if reasons:
        raise NotChecked("; ".join(reasons + findings))
    return "; ".join(findings)


def leak(share: str, held: Split, what: str = "samples") -> Failure:
    return Failure(f"{share} of the {held.name} {what} are in train too.\nLikely cause: load_data's split.")


def compare_splits(train: Split, held: Split) -> str:
    are_subsets = type(train.dataset) is type(held.dataset) is Subset
    if are_subsets and is_same_source(under_subsets(train.dataset), under_subsets(held.dataset)):
        if shared := int(torch.isin(chosen_rows(held.dataset), chosen_rows(train.dataset)).sum()):
            raise leak(str(shared), held)
        return f"{held.name} and train are disjoint subsets"
    if train.length != 1 or held.length != 1:
        return compare_contents(train, held)
    graphs = [next(split.some_samples(1)) for split in (train, held)]
    return compare_masks(graphs[0], held) if len(set(map(identity, graphs))) == 1 else compare_links(graphs, held)


def is_same_source(one: Any, other: Any) -> bool:
    """As two ImageFolders of one folder are, whatever their transforms."""

    def source(dataset: Any) -> dict[str, Any]:
        held = {name: value for name, value in getattr(dataset, "__dict__", {}).items() if "transform" not in name}
        return {name: value[:1000] if isinstance(value, list | torch.Tensor) else value for name, value in held.items()}

    is_alike = type(one) is type(other) and len(one) == len(other) and bool(source(one))
    return one is other or (is_alike and identity(source(one)) == identity(source(other)))


def compare_masks(graph: Any, held: Split) -> str:
    """One graph for all splits."""
    stores = getattr(graph, "stores", [graph] if isinstance(graph, dict) else [])
    pairs = [(store["train_mask"], store.get(f"{held.name}_mask")) for store in stores if "train_mask" in store]
    if not pairs or any(other is None or mask.dtype != torch.bool for mask, other in pairs):
        raise NotChecked(f"train and {held.name} are the same single sample, which the task must split itself")
    if shared := sum(int((mask & other).sum()) for mask, other in pairs):
        raise leak(str(shared), held)
    return f"{held.name}_mask and train_mask are disjoint"


def compare_links(graphs: list[Any], held: Split) -> str:
    """Each split is one graph. A few links may rightly recur, in a multigraph or at a later time."""
    trained, scored = map(labelled_links, graphs)
    if not trained or not scored:
        raise NotChecked(f"train and {held.name} are one sample each, and only the task knows which parts it scores")
    shared = len(scored & trained)
    features = {identity([store.get("x") for store in graph.node_stores]) for graph in graphs}
    if shared > 0.9 * len(scored) and len(features) == 1:
        raise leak(f"{shared} of {len(scored)}", held, "links")
    if shared:
        raise NotChecked(f"{shared} of {len(scored)} {held.name} links are train links too, which may be intended")
    return f"none of {len(scored)} {held.name} links is a link that train scores"


def labelled_links(graph: Any) -> set[Any]:
    """Some of them, each with its relation and label. Those with the label 0 are negatives, drawn at random."""
    links: set[Any] = set()
    for store in (store for store in getattr(graph, "edge_stores", []) if "edge_label_index" in store):
        pairs = store.edge_label_index.T[:LINKS].tolist()
        labels = store.edge_label[:LINKS].tolist() if "edge_label" in store else [1] * len(pairs)
        links |= {(store._key, *pair, str(label)) for pair, label in zip(pairs, labels, strict=False) if label}
    return links


def compare_contents(train: Split, held: Split) -> str:
    counts: Counter[int] = Counter()
    deadline = time.monotonic() + SECONDS
    for sample in train.some_samples(TRAIN_SAMPLES):
        counts[content(train, sample)] += 1
        if time.monotonic() > deadline:
            break
    picks = [content(held, sample) for sample in held.some_samples(HELD_SAMPLES)]
    twins = sum(key in counts for key in picks)
    natural_share = sum(count for count in counts.values() if count > 1) / counts.total()
    if twins / len(picks) > 0.05 + 2 * natural_share:
        raise leak(f"{twins / len(picks):.0%}", held)
    if is_random(train) or is_random(held) or transforms(train.dataset) != transforms(held.dataset):
        raise NotChecked(f"train and {held.name} samples are transformed in other ways, so copies would not look alike")
    if twins:
        return f"{twins} of {len(picks)} {held.name} samples are in train too, which its own duplicates may explain"
    return f"none of {len(picks)} {held.name} samples equals one of {counts.total()} train samples"


def content(split: Split, sample: Any) -> int:
    """A sample may be a mere number, which the split's collate function or the task's step looks up."""
    if is_number(sample) and split.collate:
        seed_everything(0)
        sample = split.batch_of([sample])
    if is_number(sample):
        raise NotChecked(f"the {split.name} samples are numbers, which may stand for other things in each split")
    return identity(sample)


def is_number(sample: Any) -> bool:
    found = list(leaves(sample))
    with suppress(TypeError):
        return len(found) == 1 and operator.index(found[0]) is not None
    return False


def is_random(split: Split) -> bool:
    readings = []
    for seed in range(2) if not split.is_stream else []:
        seed_everything(seed)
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
