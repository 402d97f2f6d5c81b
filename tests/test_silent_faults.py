"""The observer's checks of results on hand-made events, and its recording on real objects. No command is launched."""

import json
import os
import random
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from processes import EXAMPLES
from torch_geometric.data import Batch, HeteroData

sys.path.append(str(EXAMPLES.parent))
from ddp_smoke.observer import events
from ddp_smoke.observer.checks import results
from ddp_smoke.observer.checks.datasets import relation_of
from ddp_smoke.observer.inside import datasets
from ddp_smoke.observer.inside.batches import describe_shuffler
from ddp_smoke.observer.inside.digests import digest

clock = count()


def event(kind, **fields):
    return events.Event(kind=kind, time=next(clock), **{"at": "script.py:1"} | fields)


def found(*ranks, verdict="FAIL"):
    processes = {n: events.Process(n, [event("joined", rank=n), *own]) for n, own in enumerate(ranks)}
    findings = results.check(events.Run([], len(ranks), Path(), processes))
    return " ".join(finding.text for finding in findings if finding.verdict == verdict)


def backward(inputs, loss=None, is_random=False):
    how = {"has_grad": True, "is_training": True, "syncs": True, "bypasses": False, "drawn": None, "generators": []}
    return [
        event("forward", inputs=[inputs], is_random=is_random, **how),
        event("backward", loss=loss or inputs, is_zero=False),
    ]


def steps(weights, gradient=1, rate="0.1", optimizer=0, **parameter):
    row = {"name": "w", "shape": [2], "ddp": "script.py:1", "may_differ": False, "is_frozen": False} | parameter
    how = {"optimizer": optimizer, "gradients": [gradient], "rates": [rate]}
    taken = [event("step", number=n, weights=[weight], **how) for n, weight in enumerate(weights, 1)]
    return [event("optimizer", number=optimizer, parameters=[row]), *taken]


def epoch(number, batches, is_training=True, **sampler):
    sampler = {"shuffle": True, "seed": 0, "epoch": 0, "rank": 0, "num_replicas": 2, "length": 5} | sampler
    loader = {"loader_at": "script.py:1", "dataset": 1, "size": 10, "is_split": True, "is_plain": False}
    loader["shuffler"] = sampler | {"name": "DistributedSampler", "makes_batches": False}
    seen = [event("epoch", number=number, sampler=sampler | {"at": "", "is_stock": True}, **loader)]
    for batch in batches:
        seen += [event("batch", epoch=number, indices=batch, digest=batch), *backward(batch)[: 1 + is_training]]
    return seen


def test_a_repeated_order_fails_only_in_shuffled_training_over_several_epochs():
    assert "same order" in found(epoch(0, [1, 2]) + epoch(1, [1, 2]))
    assert not found(epoch(0, [1, 2]) + epoch(1, [2, 1], epoch=1))
    assert not found(epoch(0, [1, 2], shuffle=False) + epoch(1, [1, 2], shuffle=False))
    assert not found(epoch(0, [1, 2], is_training=False) + epoch(1, [1, 2], is_training=False))
    assert "one epoch" in found(epoch(0, [1, 2]), verdict="skip")


@pytest.mark.parametrize(
    ("attributes", "second", "verdict", "words"),
    [
        ({"shuffle": True, "epoch": 0}, [1, 2], "FAIL", "the Repeats stayed at epoch 0"),
        ({"shuffle": True, "epoch": 0}, [1, 3], "ok", "new order"),
        ({"epoch": 0}, [1, 2], "skip", "the Repeats kept its order"),
        ({"shuffle": True}, [1, 2], "skip", "the Repeats kept its order"),
    ],
)
def test_any_sampler_with_set_epoch_is_checked(attributes, second, verdict, words):
    sampler = type("Repeats", (), {"set_epoch": None, **attributes})()
    seen = epoch(0, [1, 2]) + epoch(1, second)
    for each in seen:
        vars(each).update(sampler=None, shuffler=describe_shuffler(torch.utils.data.DataLoader([], sampler=sampler)))
    assert words in found(seen, verdict=verdict)


def test_a_look_at_one_batch_before_the_loop_is_not_an_epoch():
    look = epoch(0, [1])[:2]
    assert "one epoch" in found(look + epoch(1, [1, 2]), verdict="skip")


@pytest.mark.parametrize(
    ("is_random", "line", "verdict"),
    [(True, "DDP(net, device_ids=[rank])", "FAIL"), (False, "", "note"), (True, "out.chunk(2)[rank]", "note")],
)
def test_one_batch_with_different_losses_fails_only_if_dropout_explains_them(is_random, line, verdict, tmp_path):
    (tmp_path / "script.py").write_text(line)

    def rank(number):
        seen = epoch(0, [1, 2], rank=number) + steps([1, 2])
        for each in seen:
            vars(each).update(at=f"{tmp_path}/script.py:1", is_random=is_random, loss=number, is_stream=False)
        return seen

    assert "Ranks 0 and 1" in found(rank(0), rank(1), verdict=verdict)


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ("for value in net.state_dict().values():\n    dist.all_reduce(value)", "note"),
        ("if step % 5000 == 0:\n    average_weights(net)", "note"),
        ("for value in net.parameters():\n    dist.all_reduce(value.grad)", "FAIL"),
    ],
)
def test_drift_is_only_a_note_if_the_code_may_average_the_weights_later(code, verdict, tmp_path):
    (tmp_path / "script.py").write_text(code)
    first, second = steps([1, 2, 3], ddp=None), steps([1, 7, 8], gradient=2, ddp=None)
    first[-1].at = f"{tmp_path}/script.py:1"
    assert "drift apart" in found(first, second, verdict=verdict)


def test_set_epoch_on_one_rank_only_fails():
    assert "epoch differs" in found(epoch(0, [1, 2], epoch=1), epoch(0, [3, 4], rank=1))
    assert not found(epoch(0, [1, 2], epoch=1), epoch(0, [3, 4], rank=1, epoch=1))


def test_equal_inputs_fail_only_if_they_change_and_give_replicas_equal_losses():
    def rank(inputs, loss=None, **parameter):
        return [*(each for x in inputs for each in backward(x, loss)), *steps([1, 2], **parameter)]

    assert "same batches" in found(rank([1, 2]), rank([1, 2, 3]))
    assert not found(rank([1, 2]), rank([1, 3]))
    assert not found(rank([1, 1]), rank([1, 1]))
    assert not found(rank([1, 2], loss=8), rank([1, 2], loss=9))
    assert not found(rank([1, 2], may_differ=True), rank([1, 2], may_differ=True))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (steps([1, 7, 8, 9], rate="0.2"), "learning rate differs"),
        (steps([6, 7, 8, 9]), "start from different weights"),
        (steps([1, 7, 8, 9], gradient=2), "bypasses"),
        (backward(1) * 3, "never calls"),
    ],
)
def test_drift_is_given_its_cause(other, cause):
    assert cause in found(steps([1, 2, 3, 4]), other)


@pytest.mark.parametrize(
    "other",
    [steps([1, 2, 3]), steps([1, 7, 3, 9], gradient=2), steps([1, 9, 2, 8, 3, 4]), steps([6, 7, 8], shape=[3])],
    ids=["ended sooner", "averaged now and then", "join", "another part of the model"],
)
def test_weights_that_rightly_differ_are_no_drift(other):
    assert not found(steps([1, 2, 3, 4]), other)


def test_unwrapped_weights_are_only_a_note_if_the_model_may_be_split():
    first, second = steps([1, 2, 3], ddp=None), steps([1, 7, 8], gradient=2, ddp=None)
    assert "not wrapped" in found(first, second)
    assert not found([*first, event("collective", name="all_gather")], second)


def test_zero_gradients_fail_only_if_nothing_learns():
    idle = backward(1) + steps([1, 1, 1], gradient=None)
    assert "does not depend" in found(idle)
    assert "never called" in found(steps([1, 1], gradient=None))
    assert not found(idle + steps([1, 2], optimizer=1, name="v"))
    assert "No gradient reached w" in found(idle + steps([1, 2], optimizer=1, name="v"), verdict="note")
    assert not found(steps([1, 2, 3], gradient=None))


def held(inputs, labels=None):
    return SimpleNamespace(samples=list(zip(inputs, labels or [0] * len(inputs), strict=True)), order=0, names=[])


@pytest.mark.parametrize(
    ("other", "relation"),
    [
        (held(range(12), [0, 1] * 6), "same"),
        (held(range(11, -1, -1), [1, 0] * 6), "reordered"),
        (held(range(6, 18), [0, 1] * 6), "overlapping"),
        (held(range(12), [1, 0] * 6), "relabelled"),
        (held(range(12), [0, 0, 1] * 4), "different"),
        (held(range(20, 32)), "different"),
        (held([3] * 12), "unknown"),
    ],
)
def test_two_ranks_datasets_are_told_apart(other, relation):
    assert relation_of(held(range(12), [0, 1] * 6), other) == relation


def test_a_digest_sees_one_bit_of_a_large_tensor_and_its_order():
    tensor = torch.arange(1_000_003.0)
    changed = tensor.clone()
    changed[12_345] = torch.nextafter(changed[12_345], tensor[-1])
    assert digest({"x": tensor}) == digest({"x": tensor.clone()})
    assert len({digest(tensor), digest(changed), digest(tensor.flip(0))}) == 3


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.setenv(events.FOLDER, str(tmp_path))
    monkeypatch.setattr(datasets, "looked_into", set())
    (tmp_path / "events").mkdir()
    return lambda: [json.loads(line) for path in tmp_path.glob("events/*") for line in path.read_text().splitlines()]


def test_looking_into_a_dataset_leaves_no_trace(recorded, tmp_path):
    class Bytes:
        def __init__(self, file):
            self.file, self.cache = file, {}

        def __len__(self):
            return 9

        def __getitem__(self, index):
            self.file.seek(index)
            self.cache[index] = self.file.read(1)[0]
            return self.cache[index] + random.random() + np.random.rand() + torch.rand(1)

    (tmp_path / "data").write_bytes(os.urandom(9))
    before = random.getstate(), digest(np.random.get_state()), digest(torch.get_rng_state())
    with open(tmp_path / "data", "rb", buffering=0) as file:
        dataset = Bytes(file)
        datasets.look_into(torch.utils.data.DataLoader(dataset))
        assert file.tell() == 0
    assert not dataset.cache
    assert before == (random.getstate(), digest(np.random.get_state()), digest(torch.get_rng_state()))
    assert [(len(each["samples"]), each["is_random"]) for each in recorded()] == [(9, True)]


def graph_with(number, has_nodes, has_edges):
    """Each node holds the number of its graph, and so does each edge."""
    graph = HeteroData()
    graph["a"].x = torch.full((2, 1), number)
    if has_nodes:
        graph["b"].x = torch.full((3, 1), number)
    if has_edges:
        graph["a", "b"].edge_index, graph["a", "b"].owner = torch.tensor([[0], [2]]), torch.tensor([number])
    return graph


def is_whole(graphs):
    batch = Batch.from_data_list(graphs)
    if any(store._key not in batch.node_types + batch.edge_types for graph in graphs for store in graph.stores[1:]):
        return False
    pairs = [(store.x[:, 0], store.batch) for store in batch.node_stores]
    for edges in batch.edge_stores:
        pairs += [(batch[kind].x[ends, 0], edges.owner) for kind, ends in zip("ab", edges.edge_index, strict=True)]
    return all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("kinds", ["FFF", "FFN", "FNF", "NFF", "FAF", "AFF", "FFA", "NAN", "NNA", "AAA"])
def test_a_batch_is_called_broken_exactly_if_it_is_and_the_printed_fix_makes_it_whole(kinds, recorded):
    graphs = [graph_with(number, kind in "FN", kind == "F") for number, kind in enumerate(kinds)]
    datasets.collate(lambda *_: None, Batch, graphs)
    assert bool(recorded()) != is_whole(graphs)
    exec(results.PADDING.format(graphs="graphs"), {"graphs": graphs, "torch": torch})
    assert is_whole(graphs)


def test_files_are_in_the_folders_order_until_they_are_sorted(tmp_path, monkeypatch):
    files = [f"{number}.npy" for number in (5, 3, 8, 0, 9, 1, 7, 2)]
    monkeypatch.setattr(os, "listdir", lambda _: ["labels.csv", *files])
    dataset = SimpleNamespace(root=tmp_path)
    assert datasets.is_in_folder_order(dataset, files)
    assert not datasets.is_in_folder_order(dataset, sorted(files))
    assert not datasets.is_in_folder_order(dataset, files[::-1])
