"""Cutting by size changes no gradient, and costs stay flat as data, models and runs grow. Nothing here is timed."""

import csv
import math
import re

import pytest
import torch
from hypothesis import given, strategies as st
from oracle import plain_in_order
from processes import assert_close, assert_same_run, checkpoint, log_rows

from ddp_extras.orders import LongOrder
from ddp_extras.sizes import CPU_PASS_COST, cut_balanced, cut_padded

TEXTS = """
    LENGTHS = [3 + (7 * n) % 11 + 300 * (n % 9 == 0) for n in range(40)]
    def texts(count): return [torch.arange(length) % 7 + n / 50 for n, length in enumerate(LENGTHS[:count])]
    def load_data(options): return {"train": texts(40), "val": texts(13)}
    def load_inputs(options, spec): return texts(13)
    def pad(texts): return nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-1)
    def build_collate(options, data, split): return pad
    def build_model(options, spec): return seeded(nn.Linear(1, 1))
    def step(model, batch):
        real = batch >= 0
        print(*batch.shape, file=open(f"shapes-{model.training}", "a"))
        return {"loss": (model(batch[..., None] / 7)[..., 0] - batch % 2).square() * real, "weight": real, "_first": batch[:, 0], "_rows": len(batch)}
    def metrics(outputs): return {"in_order": (outputs["_first"].diff() > 0).all() and outputs["_rows"].sum() == 13}
    def predict(model, batch): return {"first": batch[:, 0]}
"""
SIZES = "    def sample_sizes(data, split): return [len(text) for text in data[split]]\n"
GRAPHS = """
    from torch_geometric.data import Data
    from torch_geometric.nn import global_mean_pool
    def graph(n): return Data(x=table(2 + 30 * (n % 7 == 0) + n % 5, n)[0], y=torch.tensor([n % 3.0]), edge_index=torch.zeros(2, n % 2, dtype=torch.long))
    def load_data(options): return {"train": [graph(n) for n in range(40)], "val": [graph(n) for n in range(13)]}
    def step(model, batch):
        print(batch.num_graphs, batch.num_nodes + batch.num_edges, file=open(f"shapes-{model.training}", "a"))
        return {"loss": (global_mean_pool(model(batch.x), batch.batch)[:, 0] - batch.y).square()}
"""


def shapes(tmp_path, training=True):
    path = tmp_path / f"shapes-{training}"
    found = [tuple(map(int, line.split())) for line in path.read_text().splitlines()]
    path.unlink()
    return found


@pytest.mark.parametrize("budget", [None, 40])
def test_padded_samples_with_sizes_train_as_without_on_far_less_padding_and_come_back_in_order(
    rows, start, tmp_path, budget
):
    settings = {"batch_size": 20, "shuffle": True}
    rows(TEXTS, name="plain").run(1, out="plain", **settings).succeeded()
    padded, _ = sum(count * width for count, width in shapes(tmp_path)), shapes(tmp_path, training=False)
    task = rows(TEXTS + SIZES)
    task.run(3, max_steps=4, micro_batch_budget=budget, **settings).succeeded()
    task.run(2, micro_batch_budget=budget, **settings).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "plain")
    seen = shapes(tmp_path) + shapes(tmp_path, training=False) * bool(budget)
    assert (
        all(count * width <= budget or count == 1 for count, width in seen)
        if budget
        else sum(c * w for c, w in seen) < padded / 3
    )
    assert log_rows(tmp_path / "run")[-1]["val/in_order"] == 1
    start(3, task.path, None, "predict.py", [tmp_path / "run"], micro_batch_size=2).succeeded()
    with (tmp_path / "predictions.csv").open(newline="") as file:
        assert_close([float(row["first"]) for row in csv.DictReader(file)], [n / 50 for n in range(13)])


def test_graphs_have_sizes_of_their_own_and_a_budget_bounds_every_pass(rows, tmp_path):
    task, settings = rows(GRAPHS), {"batch_size": 20, "shuffle": True}
    task.run(1, out="plain", **settings).succeeded()
    assert max(size for _, size in shapes(tmp_path) + shapes(tmp_path, training=False)) > 150
    task.run(3, micro_batch_budget=30, **settings).succeeded()
    assert all(size <= 30 or count == 1 for count, size in shapes(tmp_path) + shapes(tmp_path, training=False))
    assert_same_run(tmp_path / "run", tmp_path / "plain")
    assert "needs the samples' sizes" in rows(name="unsized").run(out="unsized", micro_batch_budget=30).failed()


@pytest.mark.quick
@given(
    st.lists(st.integers(0, 500), min_size=1, max_size=40),
    st.integers(1, 40),
    st.sampled_from([math.inf, 1, 300]),
    st.booleans(),
)
def test_any_cut_has_each_sample_once_within_its_limits(sizes, most, budget, is_padded):
    given = torch.tensor(sizes), budget, most, range(len(sizes))
    parts = cut_padded(*given, CPU_PASS_COST) if is_padded else cut_balanced(*given)
    assert sorted(sample for part in parts for sample in part) == list(range(len(sizes)))
    for own in ([sizes[sample] for sample in part] for part in parts):
        assert 1 <= len(own) <= most and (len(own) == 1 or (max(own) * len(own) if is_padded else sum(own)) <= budget)


@pytest.mark.quick
def test_the_busiest_of_eight_ranks_is_within_five_per_cent_of_the_mean_on_uneven_graphs():
    sizes = (4 + 0.8 * torch.randn(50, 256, generator=torch.Generator().manual_seed(0))).exp().ceil()
    for batch in sizes:
        hands = cut_balanced(batch, math.inf, 32, range(256))
        assert len(hands) == 8 and max(batch[hand].sum() for hand in hands) < 1.05 * batch.sum() / 8
    assert (sizes.view(50, 8, 32).sum(2).amax(1) / sizes.sum(1) * 8).mean() > 1.2  # in the order given


@pytest.mark.quick
@pytest.mark.parametrize("length", [2, 3, 1000, 70_001, 2**17])
def test_a_long_order_is_a_well_mixed_permutation_from_any_place(length):
    orders = [LongOrder(length, torch.Generator().manual_seed(seed)) for seed in (0, 0, 1)]
    whole = torch.cat([orders[0][start : start + 999] for start in range(0, length, 999)])
    assert whole.sort().values.equal(torch.arange(length)) and orders[1][length // 2 : length].equal(
        whole[length // 2 :]
    )
    for other in (torch.arange(length), orders[2][0:length], whole.roll(1)) if length > 100 else []:
        assert torch.corrcoef(torch.stack([whole, other]).double())[0, 1].abs() < 4 / length**0.5
    assert LongOrder(length, None)[1:3].tolist() == [1, 2][: length - 1]


PEAK = """
    def mebibytes(name): return int(next(line for line in open("/proc/self/status") if line.startswith(name)).split()[1]) // 1024
    def prepare_data(options): pass
    BASE = mebibytes("VmRSS")
    if "PEAK" in os.environ:
        __import__("atexit").register(lambda: os.write(1, f"peak {mebibytes('VmHWM') - BASE}\\n".encode()))
"""


def peak(job):
    return max(map(int, re.findall(r"^peak (\d+)", job.wait(120).succeeded(), re.MULTILINE)))


@pytest.mark.parametrize(
    "data", ["Huge()", "torch.utils.data.Subset(Huge(), range(640))", "torch.utils.data.Subset(Huge(), range(10**9))"]
)
def test_a_dataset_of_ten_billion_samples_takes_no_memory_and_resumes(rows, tmp_path, data):
    source = f"""
    class Huge(Rows):
        def __len__(self): return 10**10
        def __getitem__(self, index): return super().__getitem__(index % 26)
    Huge.__init__ = lambda self: Rows.__init__(self, "", 26, 0)
    def load_data(options): return {{"train": {data}}}
"""
    task = rows(PEAK + source)
    assert peak(task.run(2, env={"PEAK": 1}, shuffle=True, max_steps=3)) < 150
    task.run(1, shuffle=True, max_steps=6).succeeded()
    task.run(1, out="unbroken", shuffle=True, max_steps=6).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], checkpoint(tmp_path / "unbroken")["model"])


LARGE = """
    def build_model(options, spec): return nn.Sequential(nn.Linear(4, 1024), *(nn.Linear(1024, 1024) for _ in range(40)), nn.Linear(1024, 1))
    def load_data(options): return tensors() | {"test": Rows("", 3, 2)}
"""
WEIGHTS = 160  # MiB


def test_saving_resuming_and_testing_take_at_most_one_more_copy_of_the_state(rows):
    task, settings = rows(PEAK + LARGE), {"optimizer": "adamw", "lr": 1e-4, "env": {"PEAK": 1}}
    training, state = 4 * WEIGHTS, 3 * WEIGHTS  # weights, gradients and two moments; all but the gradients
    for steps in (2, 3):
        assert training < peak(task.run(2, max_steps=steps, **settings)) < training + state + 150


ON_DISK = """
    class Stored:
        def __len__(self): return 1000
        def __getitem__(self, index):
            os.write(READS, b".")
            return graph(index)
    READS = os.open(os.environ.get("READS", os.devnull), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    def load_data(options): return {"train": Stored()}
"""


def test_graphs_on_disk_are_scanned_once_and_not_again_on_resuming(rows, tmp_path):
    task, settings = rows(GRAPHS + ON_DISK), {"batch_size": 100, "shuffle": True}

    def reads(name, **more):
        task.run(2, env={"READS": tmp_path / name}, **settings | more).succeeded()
        return (tmp_path / name).stat().st_size

    assert 4000 < reads("unbroken", out="unbroken_run", workers=1) < 4300
    assert 2000 < reads("first", epochs=1) < 2300 and 2000 < reads("resumed") < 2300
    assert_same_run(tmp_path / "run", tmp_path / "unbroken_run")


def test_graphs_that_are_made_on_access_are_read_each_time_with_all_that_they_have_then(rows, tmp_path):
    task = rows("""
        from torch_geometric.data import Data
        class Relabelled:
            epoch = 0
            def __len__(self): return 26
            def __getitem__(self, index):
                graph = Data(x=torch.ones(3, 4), y=torch.tensor([float(self.epoch > 0 and index % 10 == 7)]))
                return graph.update({"mark": torch.ones(1)}) if self.epoch == 2 else graph
        def load_data(options): return {"train": Relabelled()}
        def before_step(model, context): Relabelled.epoch = context.epoch
        def step(model, batch): return {"loss": model(batch.x).square(), "changed": batch.y, "marked": float("mark" in batch)}
    """)
    task.run(2).succeeded()
    assert_close([row["train/changed"] for row in log_rows(tmp_path / "run")], [0.0, 2 / 26, 2 / 26])
    assert [row["train/marked"] for row in log_rows(tmp_path / "run")] == [0, 0, 1]


@pytest.mark.parametrize("workers", [0, 1])
def test_what_before_step_changes_in_a_dataset_holds_from_the_epochs_first_batch(rows, tmp_path, workers):
    task = rows("""
        class Distorted(Rows):
            is_on = True
            def __getitem__(self, index): return self.x[index].flip(0) if self.is_on else self.x[index], self.y[index]
        def load_data(options): return {"train": Distorted("train", 26, 0)}
        def before_step(model, context): Distorted.is_on = context.epoch < 1
    """)
    task.run(2, workers=workers).succeeded()
    model = plain_in_order(task, epochs=1)
    task.Distorted.is_on = False
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task, model, epochs=2).state_dict())
