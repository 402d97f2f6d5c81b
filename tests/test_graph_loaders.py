"""PyG's loaders as splits: on two ranks each sees every seed once an epoch, and resumes."""

import sys

import pytest
import torch
import torch_geometric.typing as backends
from oracle import IN_ORDER, plain_in_order
from processes import assert_close, assert_same_run, checkpoint, command, flags
from test_objectives import STOPPING

GRAPH = """
    from torch_geometric import loader as pyg
    from torch_geometric.data import Data, HeteroData, TemporalData
    from torch_geometric.nn import GCNConv, SAGEConv
    DRAW = torch.Generator().manual_seed(0)
    X, EDGES = torch.randn(60, 4, generator=DRAW), torch.randint(60, (2, 300), generator=DRAW)
    GRAPH = Data(x=X, edge_index=EDGES, y=X[:, 0] * X[:, 1], number=torch.arange(60))
    def noted(seeds, context):
        if context and context.split == "train" and not context.is_repeat and torch.is_grad_enabled():
            print(*seeds.tolist(), file=open(f"seen-{context.out_dir.name}-{context.epoch}", "a"))
    def build_model(options, spec): return SAGEConv(-1, 1)
"""
LOADERS = {  # the task, how many seeds it has, and whether it needs pyg-lib
    "DataLoader with follow_batch": (
        """
    class Pair(Data):
        def __inc__(self, key, value, *rest, **more): return len(self.x_s) if key == "edge_index_s" else 0
    def load_data(options):
        pairs = [Pair(x_s=X[: 2 + n % 5], edge_index_s=EDGES[:, :3] % 2, x_t=X[n : n + 1 + n % 2], number=n, junk=1) for n in range(26)]
        return {"train": pyg.DataLoader(pairs, follow_batch=["x_s", "x_t"], exclude_keys=["junk"])}
    def step(model, batch, context):
        noted(batch.number, context)
        assert "junk" not in batch and batch.x_t_batch.bincount().equal(1 + batch.number % 2)
        return {"loss": (model(batch.x_s, batch.edge_index_s) - batch.number[batch.x_s_batch, None] / 26).square()}
""",
        26,
        False,
    ),
    "NeighborLoader": (
        """
    def load_data(options): return {"train": pyg.NeighborLoader(GRAPH, [2], input_nodes=torch.arange(26), shuffle=True), "val": pyg.NeighborLoader(GRAPH, [2])}
    def step(model, batch, context):
        noted(batch.n_id[: batch.batch_size], context)
        return {"loss": (model(batch.x, batch.edge_index)[:, 0] - batch.y)[: batch.batch_size].square()}
""",
        26,
        True,
    ),
    "NeighborLoader on a heterogeneous graph": (
        """
    def load_data(options): return {"train": pyg.NeighborLoader(GRAPH.to_heterogeneous(), [2], input_nodes=("0", torch.arange(26)))}
    def step(model, batch, context):
        nodes = batch.node_stores[0]
        noted(nodes.n_id[: nodes.batch_size], context)
        return {"loss": (model(nodes.x, batch.edge_stores[0].edge_index)[:, 0] - nodes.y)[: nodes.batch_size].square()}
""",
        26,
        True,
    ),
    "LinkNeighborLoader": (
        """
    def load_data(options): return {"train": pyg.LinkNeighborLoader(GRAPH, [2], edge_label_index=EDGES[:, :26], neg_sampling_ratio=1.0)}
    def step(model, batch, context):
        noted(batch.input_id, context)
        scores = model(batch.x, batch.edge_index)[batch.edge_label_index, 0].prod(0)
        return {"loss": nn.functional.binary_cross_entropy_with_logits(scores, batch.edge_label, reduction="none")}
""",
        26,
        True,
    ),
    "ClusterLoader": (
        """
    def load_data(options):
        both_ways = Data(**GRAPH.to_dict() | {"edge_index": torch.cat([EDGES, EDGES.flip(0)], 1).unique(dim=1)})
        return {"train": pyg.ClusterLoader(pyg.ClusterData(both_ways, 26, log=False))}
    def step(model, batch, context):
        noted(batch.number, context)
        return {"loss": (model(batch.x, batch.edge_index)[:, 0] - batch.y).square()}
""",
        60,
        True,
    ),
    "TemporalDataLoader": (
        """
    EVENTS = TemporalData(src=EDGES[0, :26], dst=EDGES[1, :26], t=torch.arange(26), msg=X[:26])
    def load_data(options): return {"train": pyg.TemporalDataLoader(EVENTS, 200, neg_sampling_ratio=1.0)}
    def build_model(options, spec): return nn.Embedding(60, 2)
    def step(model, batch, context):
        noted(batch.t, context)
        assert batch.t.diff().eq(1).all() or not torch.is_grad_enabled()
        return {"loss": (model(batch.src) * (model(batch.neg_dst) - model(batch.dst))).sum(1).sigmoid()}
""",
        26,
        False,
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_sees_each_seed_once_an_epoch_on_two_ranks_and_resumes(rows, tmp_path, name):
    source, seeds, needs_library = LOADERS[name]
    if needs_library and not backends.WITH_PYG_LIB:
        pytest.skip("needs pyg-lib, which conda-forge has")
    task, settings = (
        rows(GRAPH + source + STOPPING),
        {"micro_batch_size": 4, "shuffle": "Temporal" not in name, "lr": 0.01},
    )
    task.run(1, out="one", **settings).succeeded()
    assert "at step 6" in task.run(2, env={"STOP": 6}, workers=1, **settings).failed()
    task.run(2, **settings).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "one")
    for epoch in range(3):
        assert sorted(map(int, (tmp_path / f"seen-run-{epoch}").read_text().split())) == list(range(seeds))


def test_events_are_not_shuffled_unseen_and_a_memory_that_cannot_be_shared_is_named(rows):
    memory = """
    from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator, TGNMemory
    def build_model(options, spec): return TGNMemory(60, 4, 3, 3, IdentityMessage(4, 3, 3), LastAggregator())
    def step(model, batch):
        model.detach()
        states = model(batch.n_id)[0]
        model.update_state(batch.src, batch.dst, batch.t, batch.msg)
        return {"loss": states.square()}
"""
    task = rows(GRAPH + LOADERS["TemporalDataLoader"][0] + memory)
    assert "Pass --no-shuffle" in task.run(shuffle=True).failed()
    output = task.run().failed()
    assert "The replicas differ in" in output and "'memory'" in output and "--allow-local" in output


def test_one_graph_with_masks_trains_whole_with_a_cached_lazy_layer_and_no_copy(rows, tmp_path):
    task = rows(
        GRAPH
        + """
    GRAPH.train_mask, GRAPH.val_mask = torch.arange(60) < 40, torch.arange(60) >= 40
    def load_data(options): return {"train": [GRAPH], "val": [GRAPH]}
    def build_model(options, spec): return GCNConv(-1, 1, cached=True)
    def step(model, batch, context):
        return {"loss": (model(batch.x, batch.edge_index)[:, 0] - batch.y)[batch[f"{context.split}_mask"]].square()}
"""
    )
    task.run(1, out="first", lr=0).succeeded()
    output = task.run(2).succeeded()
    assert "so 1 rank(s) will never have work" in output and "packed" not in output
    model = task.GCNConv(4, 1)
    model.load_state_dict(checkpoint(tmp_path / "first")["model"])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (model(task.X, task.EDGES)[:40, 0] - task.GRAPH.y[:40]).square().mean().backward()
        optimizer.step()
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())


def test_workers_that_are_not_forked_get_packed_graphs_and_streams(rows, project, tmp_path):
    task = rows("""
    from torch_geometric.data import Data
    if "NO_FORK" in os.environ:
        torch.multiprocessing.set_start_method("forkserver", force=True)
        torch.multiprocessing.set_forkserver_preload(["torch", "torch_geometric"])
    GRAPHS = [Data(x=table(1 + n % 4, n)[0]) for n in range(26)]
    def lanes(lane, lanes, epoch): return GRAPHS[lane::lanes]
    def load_data(options): return {"train": GRAPHS, "val": lanes}
    def step(model, batch): return {"loss": model(batch.x).square()}
""")
    settings = {"epochs": 1, "micro_batch_size": 8}
    task.run(1, out="plain", **settings).succeeded()
    words = flags(**IN_ORDER | settings, task=task.path, out_dir=tmp_path / "run", device="cpu", workers=1)
    command(sys.executable, project / "train.py", *words, env={"NO_FORK": 1})
    assert_same_run(tmp_path / "run", tmp_path / "plain")


def test_samples_that_are_a_graph_and_a_label_match_the_plain_loop(rows, tmp_path):
    task = rows(
        GRAPH
        + """
    def load_data(options): return {"train": [(Data(x=X[n : n + 1 + n % 4]), float(n % 3)) for n in range(26)]}
    def build_model(options, spec): return network()
    def step(model, batch): return {"loss": (torch.zeros(len(batch[1])).index_add(0, batch[0].batch, model(batch[0].x)[:, 0]) / 4 - batch[1]).square()}
"""
    )
    task.run(3).succeeded()
    task.build_collate = lambda *_: task.pyg.DataLoader([]).collate_fn
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task).state_dict())
