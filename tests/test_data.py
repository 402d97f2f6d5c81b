"""The task's own order, data that changes, full graphs, subgraph loaders and uneven lanes give a plain loop's result."""

import re
from types import SimpleNamespace

import pytest
import torch
from oracle import IN_ORDER, plain_in_order
from processes import assert_close, checkpoint, log_rows, wait_until
from test_alone import alone  # noqa: F401
from test_objectives import STOPPING
from torch.utils.data import Subset, TensorDataset, default_collate
from torch_geometric.data import Data, InMemoryDataset

import train as trainer
from ddp_extras import UserError


def opened(data, config=None, stored=None, **functions):
    task = SimpleNamespace(**dict.fromkeys(trainer.TASK_FUNCTIONS) | functions)
    return trainer.open_splits(task, data, None, config or trainer.Config(batch_size=4), stored or {})[0]["train"]


def fetched(split, samples):
    return split.fetch(trainer.MicroBatch(0, 0, samples, len(samples), len(samples)))


def descend(model, losses):
    """Plain SGD on each of these functions in turn. Return the weights."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for loss in losses:
        optimizer.zero_grad()
        loss().mean().backward()
        optimizer.step()
    return model.state_dict()


CURRICULUM = """
    def sample_order(data, epoch):
        order = torch.randint(9 + 5 * epoch, (10 + 9 * epoch,))
        print(*order.tolist(), file=open(f"order-{epoch}-{RANK}", "w"))
        return order.numpy()
    def sample_sizes(data, split): return [1 + n % 5 for n in range(26)] if split == "train" else None
"""


def test_a_growing_curriculum_with_a_cosine_schedule_matches_the_plain_loop_across_a_resume(rows, tmp_path):
    task, settings = rows(CURRICULUM + STOPPING), {"schedule": "cosine", "micro_batch_size": 2}
    assert "9 steps of 8" in task.run(3, env={"STOP": 4}, **settings).failed()
    edited = rows(CURRICULUM.replace("order.numpy()", "order.flip(0)") + STOPPING, name="edited")
    assert "stopped within epoch 1" in edited.run(1, **settings).failed()
    task.run(3, **settings).succeeded()
    data, model = task.load_data(None), task.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 + 3 + 4)
    for epoch in range(3):
        order = [int(word) for word in (tmp_path / f"order-{epoch}-2").read_text().split()]
        for batch in torch.utils.data.DataLoader(data["train"], 8, sampler=order):
            optimizer.zero_grad()
            task.step(model, batch)["loss"].mean().backward()
            optimizer.step()
            scheduler.step()
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())
    log, val_loss = log_rows(tmp_path / "run"), task.step(model, default_collate(list(data["val"])))["loss"].mean()
    assert [row["step"] for row in log] == [2, 5, 9]
    assert_close(log[-1]["val/loss"], val_loss.item())


@pytest.mark.parametrize(
    "settings, epochs, total_steps",
    [
        ({}, 10, 65),
        ({"max_steps": 6}, 3, 6),
        ({"max_steps": 6, "epochs": 2}, 2, 5),
        ({"max_steps": 4, "drop_last": True}, 3, 4),
    ],
)
def test_the_steps_of_an_order_that_is_longer_than_the_data_are_counted(settings, epochs, total_steps):
    config = trainer.Config(batch_size=4, **settings)
    split = opened({"train": [0, 1]}, config, sample_order=lambda data, epoch: (n % 2 for n in range(5 + 4 * epoch)))
    config, lengths = split.choose_lengths(config, {})
    assert (config.epochs, lengths["total_steps"]) == (epochs, total_steps)


@pytest.mark.parametrize("order", [None, [], [0, 6], [-1], [0.0], [True], [[0, 1]], [[0], [1, 2]], "01", {0, 1}])
def test_an_order_that_is_no_list_of_sample_numbers_is_refused(order):
    with pytest.raises(UserError, match="sample_order must return one flat list of sample numbers from 0 to 5"):
        opened({"train": range(6)}, sample_order=lambda *_: order).choose_lengths(trainer.Config(), {})


def test_an_order_that_cannot_be_followed_is_refused():
    def count(order, data=range(40), weights=None, **settings):
        config = trainer.Config(batch_size=4, **settings)
        split = opened({"train": data}, config, sample_order=order, sample_weights=weights)
        split.choose_lengths(config, {})
        return split.tasks_order

    private, chosen = torch.Generator(), [0]
    for message, arguments in {
        "another order each time": {"order": lambda *_: torch.randperm(40, generator=private)},
        "Remove sample_weights": {"order": lambda *_: [0], "weights": lambda _: [1] * 40},
        "Remove sample_order": {"order": lambda *_: [0], "data": lambda lane, lanes, epoch: [lane] * 99},
        "less than a batch": {"order": lambda *_: [0], "drop_last": True},
        "epochs of one length": {"order": lambda _, epoch: range(1 + epoch), "schedule": "step"},
    }.items():
        with pytest.raises(UserError, match=message):
            count(**arguments)
    order = count(lambda *_: chosen)
    chosen += [1] * 4
    with pytest.raises(UserError, match="2 steps, but 1 at the start"):
        order.for_training(0)


def test_an_order_that_follows_the_rank_is_refused(rows):
    task = rows("def sample_order(data, epoch): return [0, 1, RANK * epoch]")
    assert "the ranks different orders for epoch 1" in task.run().failed()


def test_a_dataset_that_grows_or_is_replaced_is_refused(rows):
    task = rows("""
        class Growing(Rows):
            count = 10
            def __len__(self): return self.count
            def set_epoch(self, epoch): self.count = 10 + 8 * epoch
        def load_data(options): return {"train": Growing("", 26, 0)}
    """)
    assert re.search("had 10 samples at the start, and now has 18.*sample_order", task.run(1).failed())
    split = opened(data := {"train": [0, 1]})
    data["train"] = [1, 0]
    with pytest.raises(UserError, match="was replaced"):
        split.order(1, True)


def test_a_subset_whose_indices_change_is_followed():
    subset = Subset(Subset(TensorDataset(torch.arange(9)), torch.tensor([8, 6, 4, 2])), [0, 1])
    split = opened({"train": subset})
    subset.indices = [3, 2]
    assert fetched(split, [1, 0])[0].tolist() == [4, 2]


def test_a_change_to_one_packed_graph_is_followed():
    graphs = [Data(x=torch.ones(2, 1), y=torch.zeros(1)) for _ in range(9)]
    split, stored = opened({"train": graphs}), InMemoryDataset()
    stored.data, stored.slices = stored.collate(graphs)
    graphs[1].y = torch.ones(1)
    graphs[2].y[0] = 2
    graphs[3] = Data(x=torch.ones(2, 1), y=torch.full([1], 3.0))
    graphs[4].mark = 1
    assert split.read_whole and "mark" in fetched(split, [4])
    assert [fetched(split, [0, n]).y[1].item() for n in (1, 2, 3, 5)] == [1, 2, 3, 0]
    split = opened({"train": stored})
    stored.transform = lambda graph: graph.update({"y": graph.y + 7})
    assert split.read_whole and fetched(split, [0, 1]).y.tolist() == [7, 7]


def test_labels_that_before_step_changes_through_numpy_reach_loader_workers(rows, tmp_path):
    task = rows("""
        from torch_geometric.data import Data
        LABELS = torch.zeros(26).numpy()
        def load_data(options): return {"train": [Data(x=torch.ones(2, 4), y=torch.from_numpy(LABELS[n : n + 1])) for n in range(26)]}
        def before_step(model, context): LABELS[17] = 26 * context.epoch
        def step(model, batch): return {"loss": model(batch.x).square(), "label": batch.y}
    """)
    task.run(2, workers=1).succeeded()
    assert_close([row["train/label"] for row in log_rows(tmp_path / "run")], [0.0, 1.0, 2.0])


FULL_GRAPH = """
    from torch_geometric.data import Batch, Data, HeteroData
    from torch_geometric.nn import GCNConv, SAGEConv
    from torch_geometric.transforms import ToSparseTensor
    X, Y = table(30, 0)
    EDGES = torch.randint(30, (2, 90), generator=torch.Generator().manual_seed(0)).unique(dim=1)
    GRAPH = HeteroData(user={"num_nodes": 30}, item={"x": X, "y": Y}, user__likes__item={"edge_index": EDGES})
    GRAPH.adj_t = ToSparseTensor(layout=torch.sparse_csr)(Data(edge_index=EDGES, num_nodes=30)).adj_t
    def load_data(options): return {"train": GRAPH, "val": GRAPH}
    def build_model(options, spec):
        return nn.ModuleList([nn.Embedding(30, 3), SAGEConv((-1, -1), 1), GCNConv(-1, 1, cached=True)])
    def losses(model, graph, is_training):
        items = graph["item"]
        scores = model[1]((model[0].weight, items.x), graph["likes"].edge_index) + model[2](torch.eye(items.num_nodes), graph.adj_t)
        return (scores[:, 0] - items.y)[(torch.arange(30) < 20) == is_training].square()
    def step(model, batch, context):
        assert batch is GRAPH and batch["item"].x is X
        return {"loss": losses(model, batch, context.split == "train")}
"""


def plain_full_batch(task, tmp_path):
    """Three steps from the weights of the run `first`, which has learnt nothing."""
    model = task.build_model(None, None)
    model.load_state_dict(checkpoint(tmp_path / "first")["model"])
    assert model[2].lin.weight.shape == (1, 30)
    weights = descend(model, [lambda: task.losses(model, task.GRAPH, True)] * 3)
    return weights, task.losses(model, task.GRAPH, False).mean().item()


def test_one_graph_is_its_own_batch_with_lazy_cached_and_sparse_layers_across_a_resume(rows, alone, tmp_path):  # noqa: F811
    task = rows(FULL_GRAPH + STOPPING)
    task.run(1, out="first", lr=0, epochs=1).succeeded()
    assert "at step 2" in task.run(3, env={"STOP": 2}, drop_last=True, workers=2).failed()
    assert "graphs" not in task.run(1, drop_last=True, workers=2).succeeded()
    alone(3, task.path, "lone", workers=2, **IN_ORDER).succeeded()
    for out in ("run", "lone"):
        result = checkpoint(tmp_path / out)["model"], log_rows(tmp_path / out)[-1]["val/loss"]
        assert_close(result, plain_full_batch(task, tmp_path))


def test_a_list_of_one_graph_warms_up_on_that_graph_alone(rows, tmp_path):
    source = FULL_GRAPH.replace('GRAPH, "val": GRAPH', '[GRAPH], "val": [GRAPH]')
    task = rows(source.replace('batch is GRAPH and batch["item"].x is X', "batch.num_graphs == 1"))
    task.run(1, out="first", lr=0, epochs=1).succeeded()
    task.run(1).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_full_batch(task, tmp_path)[0])


def test_the_warm_up_shows_rare_attributes_in_batches_no_larger_than_trainings():
    graphs = [Data(x=torch.ones(2, 1), edge_index=torch.zeros(2, int(n == 5), dtype=torch.long)) for n in range(9)]
    split = opened({"train": graphs})
    batches = [micro.batch for micro in split.preview(2, 1, rare_first=True)]
    assert {batch.num_graphs for batch in batches} == {1} and any(batch.num_edges for batch in batches)


def test_a_subgraph_loaders_batch_keeps_its_edges_on_any_number_of_ranks(rows, tmp_path):
    task = rows("""
        from torch_geometric.data import Data
        from torch_geometric.loader import RandomNodeLoader
        from torch_geometric.nn import SAGEConv
        X, Y = table(29, 0)
        GRAPH = Data(x=X, y=Y, edge_index=torch.randint(29, (2, 200), generator=torch.Generator().manual_seed(0)))
        def load_data(options): return {"train": RandomNodeLoader(GRAPH, 2), "val": RandomNodeLoader(GRAPH, 1)}
        def build_model(options, spec): return seeded(SAGEConv(4, 1))
        def step(model, batch): return {"loss": (model(batch.x, batch.edge_index)[:, 0] - batch.y).square()}
    """)
    data, model = task.load_data(None), task.build_model(None, None)
    with pytest.raises(UserError, match="Pass --batch-size 15"):
        opened(data)
    task.run(3, batch_size=15).succeeded()
    weights = descend(model, [lambda batch=batch: task.step(model, batch)["loss"] for batch in data["train"]] * 3)
    assert_close(checkpoint(tmp_path / "run")["model"], weights)
    assert_close(log_rows(tmp_path / "run")[-1]["val/loss"], task.step(model, task.GRAPH)["loss"].mean().item())


def test_batchnorm_sees_the_whole_batch_though_samples_have_sizes(rows, tmp_path):
    task = rows("""
        def sample_sizes(data, split): return [1 + 900 * (n % 3 == 0) for n in range(len(data[split]))]
        def build_model(options, spec): return network(nn.BatchNorm1d(6))
    """)
    task.run(1).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task).state_dict())


def test_fewer_shards_than_lanes_still_fill_each_batch_across_a_resume(rows, tmp_path):
    source = """
    SHARDS = [range(20), range(20, 26)]
    def lanes(lane, lanes, epoch): return (Rows("", 26, 0)[n] for shard in SHARDS[lane::lanes] for n in shard)
    def load_data(options): return {"train": lanes}
"""
    task, settings = rows(source + STOPPING), {"micro_batch_size": 2, "max_steps": 99, "epochs": 2}
    assert "at step 6" in task.run(3, env={"STOP": 6}, **settings).failed()
    task.run(2, workers=1, **settings).succeeded()
    batches = [[0, 1, 20, 21, 2, 3, 22, 23], [4, 5, 24, 25, 6, 7, 8, 9], [*range(10, 18)], [18, 19]]
    model, (x, y) = task.network(), task.table(26, 0)
    weights = descend(model, [lambda ids=ids: task.step(model, (x[ids], y[ids]))["loss"] for ids in batches * 2])
    assert_close(checkpoint(tmp_path / "run")["model"], weights)


ENDLESS = """
    def records(lane, lanes, epoch):
        for n in __import__("itertools").count():
            if n == 40 and "BAD" in os.environ: raise OSError("the record is cut short")
            yield table(1, 1000 * lane + n)
    def load_data(options): return {"train": lambda *place: ((x[0], y[0]) for x, y in records(*place))}
"""


def test_an_endless_stream_is_saved_on_a_timer_and_its_error_is_not_skipped_in_silence(rows, tmp_path):
    task, settings = rows(ENDLESS), {"max_steps": 30, "micro_batch_size": 4, "checkpoint_seconds": 1e-6}
    output = task.run(1, env={"BAD": 1}, skip_bad_steps=9, **settings).failed()
    assert "the record is cut short" in output and "Catch the error inside the stream" in output
    assert checkpoint(tmp_path / "run")["progress"]["step"] == 10


def test_a_stream_that_hangs_at_the_start_of_an_epoch_says_where(rows):
    task = rows("""
        def hanging(lane, lanes, epoch):
            time.sleep(600 * epoch)
            yield from list(tensors()["train"])[lane::lanes]
        def load_data(options): return {"train": hanging}
    """)
    job = task.run(1, max_steps=99, timeout=2)
    wait_until(lambda: re.search("is still .*hanging", job.output, re.DOTALL))


def test_a_list_of_ready_batches_is_told_how_to_train(rows, tmp_path):
    source = """
    def load_data(options): return {"train": [(table(3, n)[0], torch.arange(3) % 2) for n in range(11)]}
    def build_model(options, spec): return seeded(nn.Linear(4, 2))
    def step(model, batch): return {"loss": nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")}
"""
    assert "If each sample is a ready batch" in rows(source).run(1).failed()
    task = rows(source + "    def build_collate(options, data, split): return lambda x: x[0]", name="fixed")
    task.run(1, micro_batch_size=1).succeeded()
    task.build_collate = lambda *_: lambda batches: [torch.cat(parts) for parts in zip(*batches, strict=True)]
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task).state_dict())


def test_a_corrupt_graph_on_disk_is_named_and_its_steps_are_skipped(rows, tmp_path):
    task = rows("""
        from torch_geometric.data import Batch, Data
        class OnDisk(Rows):
            def __getitem__(self, n): return Data(x=Rows.__getitem__(self, n)[0][None], y=self.y[n, None])
        def load_data(options): return {"train": OnDisk("train", 26, 0)}
        def build_model(options, spec): return nn.Sequential(nn.LazyLinear(4), network())
        def before_step(model, context): context.step or seeded(model)
        def step(model, batch): return rows.step(model, (batch.x, batch.y))
    """)
    output = task.run(2, env={"BROKEN": "train:0"}, skip_bad_steps=3).succeeded()
    assert output.count("That was in reading train sample 0.") == 3
    task.build_collate = lambda *_: task.Batch.from_data_list
    model = task.seeded(torch.nn.Sequential(torch.nn.Linear(4, 4), task.network()))
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task, model, skip=[0]).state_dict())
