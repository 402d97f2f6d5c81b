"""Lazy models train with no warm-up code in the task."""

import copy

import lazy_graphs
import pytest
import torch
from oracle import SGD, plain_sgd
from processes import assert_close, assert_same_run, checkpoint
from torch_geometric.data import Batch

BASE = {**SGD, "batch_size": 8, "epochs": 2}


def test_the_lazy_hetero_request_trains_on_two_ranks_as_a_plain_pyg_loop_does(start, tmp_path):
    whole = BASE | {"batch_size": 29, "epochs": 3}
    start(1, "lazy_graphs", out="initial", **whole | {"lr": 0}).succeeded()
    start(2, "lazy_graphs", **whole).succeeded()
    options = lazy_graphs.Options()
    model, batch = lazy_graphs.Model(options), Batch.from_data_list(lazy_graphs.load_data(options)["train"])
    model.load_state_dict(checkpoint(tmp_path / "initial")["model"])
    optimizer, initial = plain_sgd(model), copy.deepcopy(model.head.weight)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(batch), batch.y).backward()
        optimizer.step()
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())
    assert (model.head.weight - initial).abs().max() > 1e-3


def test_rare_relations_and_branches_are_reached_and_dead_ones_named(start, tmp_path):
    output = start(2, "lazy_graphs", oddities=True, **BASE).succeeded()
    frozen = [line for line in output.splitlines() if "frozen" in line]
    assert len(frozen) == 1 and {name.split(".")[0] for name in frozen[0].split(": ")[1].split(", ")} == {
        "dead",
        "dead_too",
    }
    weights = checkpoint(tmp_path / "run")["model"]
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert weights["auxiliary.weight"].shape == (3, 8)
    assert weights["convs.0.convs.<comment___on___token>.lin_l.weight"].shape == (8, 7)
    lazy_graphs.Model(lazy_graphs.Options(oddities=True)).load_state_dict(weights, strict=True)
    start(1, "lazy_graphs", out="one", oddities=True, pack_gb=0, **BASE).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "one")


@pytest.mark.parametrize(
    "wrap, path",
    [
        ("stored(graphs)", "packed"),
        ("Subset(stored(graphs), range(len(graphs)))", "packed"),
        ("OnDisk(graphs)", "one by one"),
    ],
)
def test_every_kind_of_graph_dataset_gives_the_lists_result(start, variant, tmp_path, wrap, path):
    task = variant(
        f"""
        from torch.utils.data import Subset
        from torch_geometric.data import InMemoryDataset
        def stored(graphs):
            dataset = InMemoryDataset()
            dataset.data, dataset.slices = dataset.collate(graphs[::-1])
            return dataset[::-1]
        class OnDisk:
            def __init__(self, graphs): self.graphs = graphs
            def __len__(self): return len(self.graphs)
            def __getitem__(self, index): return (torch.rand(1), self.graphs[index].clone())[1]
        def load_data(options):
            return {{split: {wrap} for split, graphs in lazy_graphs.load_data(options).items()}}
    """,
        base="lazy_graphs",
    )
    assert path in start(2, task, workers=1, **BASE).succeeded()
    start(1, "lazy_graphs", out="list", **BASE).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "list")


def test_spawned_workers_give_the_same_result(start, project, variant, tmp_path):
    from processes import command, flags, sys

    task = variant("torch.multiprocessing.set_start_method('spawn', force=True)", base="lazy_graphs")
    settings = flags(task=task, out_dir=tmp_path / "run", workers=1, device="cpu", **BASE)
    task.write_text(
        task.read_text() + "\ndef load_data(options): return {'train': lazy_graphs.load_data(options)['train']}"
    )
    command(sys.executable, project / "train.py", *settings)
    start(2, task, out="plain", **BASE).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "plain")


LATE = """
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.late, self.calls = nn.LazyLinear(1), nn.LazyLinear(1), nn.Buffer(torch.zeros(()))
        def forward(self, batch):
            self.calls += 1
            rows = %s
            return self.first(batch["x"]) + (self.late(batch["x"]) * rows[:, None, None] if rows.any() else 0)
    def build_model(options, spec):
        return Late()
    def step(model, batch):
        return {"loss": model(batch).square()}
"""


def test_a_layer_that_one_sample_reaches_is_found_and_the_warm_up_leaves_no_trace(start, variant, tmp_path):
    task = variant(LATE % 'batch["id"] == 47')
    assert "frozen" not in start(1, task, val_samples=0, **BASE).succeeded()
    start(3, task, out="three", val_samples=0, **BASE).succeeded()
    one, three = checkpoint(tmp_path / "run")["model"], checkpoint(tmp_path / "three")["model"]
    assert one["calls"] == 14 and one["late.weight"].shape == (1, 4)
    assert_close(three, one)


def test_step_gets_its_samples_numbers_in_the_warm_up(rows):
    task = rows("""
        def build_model(options, spec): return nn.LazyLinear(1)
        def step(model, batch, context):
            assert batch[0].equal(context.data[context.split].x[list(context.samples)])
            print("lazy" if nn.parameter.is_lazy(model.weight) else "ready", list(context.samples))
            return rows.step(model, batch)
    """)
    assert "lazy [0, 1, 2, 3, 4, 5]" in task.run(1, epochs=1).succeeded()


def test_calling_an_unreached_layer_later_names_it(start, variant):
    task = variant(LATE % 'torch.full_like(batch["id"], torch.is_grad_enabled())')
    assert "The lazy layer 'late' was called" in start(2, task, **BASE).failed()


def test_a_model_with_nothing_lazy_gets_no_extra_call(start, tmp_path):
    start(env={"RECORD": tmp_path}, **BASE).succeeded()
    assert len((tmp_path / "seen-0.txt").read_text().split()) == 2 * 53


def test_attributes_that_only_one_split_has_are_there_in_its_mode(start, variant):
    task = variant(
        """
        def load_data(options):
            data = lazy_graphs.load_data(options)
            for split, graphs in data.items():
                for graph in graphs:
                    graph["for_training" if split == "train" else "for_scoring"] = 1.0
            return data
        def step(model, batch):
            assert len(batch.for_training if model.training else batch.for_scoring) == batch.num_graphs
            return lazy_graphs.step(model, batch)
    """,
        base="lazy_graphs",
    )
    assert "Done" in start(2, task, oddities=True, **BASE).succeeded()
