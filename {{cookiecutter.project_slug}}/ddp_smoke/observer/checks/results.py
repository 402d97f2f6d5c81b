"""Faults that raise no error, and give a worse model or a wrong score."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ddp_smoke.observer.checks.batches import check_augmentation, check_batches
from ddp_smoke.observer.checks.datasets import check_datasets
from ddp_smoke.observer.checks.epochs import check_order, check_validation, dataset_name
from ddp_smoke.observer.checks.replicas import check_drift, check_gradients
from ddp_smoke.observer.events import Run
from ddp_smoke.observer.findings import Finding
from ddp_smoke.observer.source import text_at

PADDING = """\
{graphs} = list({graphs})  # before the sampler and the DataLoader: give each graph every type, if only empty
empty = {{}}
for graph in {graphs}:
    for key, store in graph.node_items() + graph.edge_items():
        for name, x in store.items():
            empty[key, name] = x.narrow(graph.__cat_dim__(name, x, store), 0, 0) if torch.is_tensor(x) else 0
for graph in {graphs}:
    for (key, name), x in empty.items():
        graph[key].setdefault(name, x)"""


def check(run: Run) -> list[Finding]:
    checks = [check_gradients, check_graphs, check_saved_keys]
    if run.ranks:
        checks += [check_order, check_validation]
    if len(run.ranks) > 1:
        checks += [check_datasets, check_batches, check_augmentation, check_drift]
    return list(dict.fromkeys(finding for each in checks for finding in each(run)))


def check_graphs(run: Run) -> Iterator[Finding]:
    broken = run.of("broken_batch")
    if not broken:
        return
    lost = sorted({event.type for event in broken if event.is_lost})
    shifted = sorted({event.type for event in broken if not event.is_lost})
    text = "PyG takes a batch's types from its first graph, and these graphs do not all have the same types."
    if lost:
        text += f"\nA batch lost a type, which the model then never saw: {', '.join(lost)}."
    if shifted:
        text += f"\nEdges or nodes were shifted into another graph of the batch: {', '.join(shifted)}."
    first = broken[0]  # it may come from a loader's worker
    owners = [run.processes[pid] for pid in first.pids if pid in run.processes]
    starts = [event for owner in owners[::-1] for event in owner.of("epoch") if event.time <= first.time]
    if not starts or "from_data_list" in text_at(first.at):
        yield Finding("FAIL", text, (first.at,), PADDING.format(graphs="dataset"))
    else:
        yield Finding("FAIL", text, (starts[-1].loader_at,), PADDING.format(graphs=dataset_name(starts[-1])))


def check_saved_keys(run: Run) -> Iterator[Finding]:
    for event in run.of("prefixed_keys")[:1]:
        text = f'The saved keys begin with "module.", as in "{event.key}". The model without DDP cannot load them.'
        line = text_at(event.at)
        fix = re.sub(r"([\w.]+)\.state_dict\(\)", r"\1.module.state_dict()", line)
        yield Finding(
            "note", text, (event.at,), fix if line.count(".state_dict()") == 1 else "model.module.state_dict()"
        )
