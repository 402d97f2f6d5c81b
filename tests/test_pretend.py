"""The accelerator's code path, on a test double (pretend.py). It shows nothing of speed, streams or NCCL."""

import csv
import json
import textwrap

import pytest
import torch
from oracle import IN_ORDER, plain_in_order
from processes import EXAMPLES, ROOT, assert_close, assert_same_run, checkpoint, log_rows
from test_objectives import STOPPING
from test_recipes import RECIPES, recipe_settings, tiny_language_model  # noqa: F401

pytestmark = pytest.mark.skipif(
    not torch.__version__.startswith("2.13") or torch.accelerator.is_available(),
    reason="the pretend accelerator needs torch 2.13, and no real one",
)


@pytest.fixture
def pretend(start, project):
    def pretend(ranks, task, out="run", script="train.py", args=(), **settings):
        job = start(
            ranks, task, out, ROOT / "tests" / "pretend.py", [project / script, *args], device="auto", **settings
        )
        return job.wait(120)

    return pretend


def confidences(path):
    with path.open(newline="") as file:
        return [float(row["confidence"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("name", ["hetero_graph", "hetero_node", "tensor"])
def test_an_example_trains_resumes_and_predicts_as_on_the_cpu_from_the_same_lazy_weights(
    pretend, start, tmp_path, name
):
    task, settings = (
        EXAMPLES / f"{name}.py",
        {"optimizer": "sgd", "schedule": "constant", "batch_size": 400, "dropout": 0},
    )
    settings |= {"hidden": 8, "lr": 0.05}
    assert "2 rank(s) on pretend" in pretend(2, task, max_steps=2, **settings).succeeded()
    pretend(2, task, max_steps=4, workers=1, **settings).succeeded()
    start(2, task, "cpu", max_steps=4, **settings).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], checkpoint(tmp_path / "cpu")["model"])
    pretend(2, task, None, "predict.py", [tmp_path / "run" / "last.pt"], output="device.csv").succeeded()
    start(1, task, None, "predict.py", [tmp_path / "cpu" / "last.pt"], output="cpu.csv").succeeded()
    assert_close(confidences(tmp_path / "device.csv"), confidences(tmp_path / "cpu.csv"))


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_on_the_device(pretend, request, tmp_path, name):
    task, settings = recipe_settings(name, request)
    assert "on pretend" in pretend(2, task, env={"USE_HUB_KERNELS": 0}, **settings | {"max_steps": 3}).succeeded()
    assert [row for row in log_rows(tmp_path / "run") if "epoch" in row][-1]["train/grad_norm"] > 0


WIDE = """
    def build_model(options, spec):
        model = network(nn.Tanh(), nn.Linear(6, 90_000), nn.Tanh(), nn.Linear(90_000, 6))  # several of DDP's buckets
        model[4].weight.data /= 1000
        model.unused = nn.Linear(1, 1).requires_grad_(False)
        model.unused.weight.data, model.unused.bias.data = torch.ones(1, 1), torch.zeros(1)
        return model
"""


@pytest.mark.parametrize("settings", [{"clip_norm": 1e6}, {"precision": "fp16"}, {"deterministic": True}], ids=str)
def test_a_model_of_several_buckets_matches_the_plain_loop_across_a_stop(pretend, rows, tmp_path, settings):
    task, settings = rows(WIDE + STOPPING), IN_ORDER | {"lr": 1e-5, "epochs": 2, "micro_batch_size": 3} | settings
    assert "Stopped and saved at step 3" in pretend(2, task.path, env={"STOP": 3}, **settings).failed()
    pretend(2, task.path, **settings).succeeded()
    model = task.build_model(None, None)
    plain_in_order(task, model, [torch.optim.SGD(model.parameters(), 1e-5)], epochs=2)
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())


PLAIN_DDP = """
    if __name__ == "__main__":
        torch.distributed.init_process_group("gloo")
        ddp = nn.parallel.DistributedDataParallel(build_model(None, None).to("pretend"))
        optimizer, data = torch.optim.SGD(ddp.parameters(), 0.1), load_data(None)["train"]
        sampler = torch.utils.data.DistributedSampler(data)
        for batch in torch.utils.data.DataLoader(data, 4, sampler=sampler, num_workers=1, pin_memory=True):
            optimizer.zero_grad()
            loss = rows.step(ddp, [part.to("pretend", non_blocking=True) for part in batch])["loss"].mean()
            loss.backward()
            print(loss.item())
            optimizer.step()
"""
FEEDING = {
    "weights and more to log": """
        def step(model, batch): return rows.step(model, batch) | {"weight": batch[1] > -9, "size": batch[1].abs()}
    """,
    "a count on the device": """
        def step(model, batch): return {"loss": rows.step(model, batch)["loss"].mean(), "count": (batch[1] > -9).sum()}
    """,
    "batch_loss and after_step": """
        def step(model, batch): return {"_losses": rows.step(model, batch)["loss"]}
        def batch_loss(outputs): return outputs["_losses"].logsumexp(0)
        def after_step(model, outputs, context): pass
    """,
    "an expanded tensor": """
        def collate(samples):
            x, y = torch.utils.data.default_collate(samples)
            return [x[:1].expand_as(x), y]
        def build_collate(options, data, split): return collate
    """,
}
LONG_EPOCH = '\n        def load_data(options): return {"train": TensorDataset(*table(240, 0))}\n'


def steady_counts(folder, name, ranks):
    """Each rank's steps 19 to 29, among which no check of the weights comes."""
    return [json.loads((folder / f"{name}-{rank}.json").read_text())[18:29] for rank in range(ranks)]


@pytest.mark.parametrize(("name", "ranks"), [*((name, 2) for name in FEEDING), ("a count on the device", 1)])
def test_a_step_waits_pins_and_frees_as_a_plain_ddp_loop_does(pretend, start, rows, tmp_path, name, ranks):
    script = rows(LONG_EPOCH + textwrap.indent(PLAIN_DDP, "    "), name="plain").path
    start(2, None, None, ROOT / "tests" / "pretend.py", [script], {"COUNTS": "plain"}).wait(120).succeeded()
    plain = steady_counts(tmp_path, "plain", 2)[0][0]
    assert (plain["waits"], plain["pinned copies"]) == (1, 2)
    settings = IN_ORDER | {"batch_size": 8, "micro_batch_size": 2, "epochs": 1, "workers": 1, "clip_norm": 1}
    pretend(ranks, rows(LONG_EPOCH + FEEDING[name]).path, env={"COUNTS": "ours"}, **settings).succeeded()
    for steps in steady_counts(tmp_path, "ours", ranks):
        assert len(steps) == 11 and len({step["live"] for step in steps}) == 1, steps
        for step in steps:
            assert step["waits"] == plain["waits"], step
            passes = 4 // ranks * (2 if "batch_loss" in name else 1)  # batch_loss runs each micro-batch twice
            assert step["pinned copies"] == plain["pinned copies"] * passes, step
            assert not {"unpinned copies", "pinned in the main thread"} & step.keys(), step


BATCHES = {
    "a stored graph": "lambda ids: (GRAPH, torch.tensor(ids))|(batch[0].x[batch[1]], batch[0].y[batch[1]])",
    "its own to": "lambda ids: Own(X[ids], Y[ids])|(batch.x, batch.y)",
    "a mapping": "lambda ids: UserDict(x=X[ids], y=Y[ids])|(batch['x'], batch['y'])",
    "a namespace": "lambda ids: SimpleNamespace(x=X[ids], y=Y[ids])|(batch.x, batch.y)",
    "already on the device": "None|batch",
}


@pytest.mark.parametrize("name", BATCHES)
def test_any_batch_reaches_the_device_and_the_dataset_stays_as_it_was(pretend, rows, tmp_path, name):
    collate, unpack = BATCHES[name].split("|")
    task = rows(f"""
        from collections import UserDict
        from types import SimpleNamespace
        from torch_geometric.data import Data
        X, Y = table(26, 0)
        GRAPH = Data(x=X, y=Y)
        class Own:
            def __init__(self, x, y): self.x, self.y = x, y
            def to(self, device): return Own(self.x.to(device), self.y.to(device))
        def load_data(options):
            return {{"train": list(range(26)) if ({collate}) else TensorDataset(X.to("pretend"), Y.to("pretend"))}}
        def build_collate(options, data, split): return {collate}
        def step(model, batch):
            assert GRAPH.x is X
            return rows.step(model, {unpack})
    """)
    pretend(2, task.path, **IN_ORDER).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(rows(name="plain")).state_dict())


def test_a_devices_error_is_printed_before_its_back_end_aborts_the_rank(pretend, rows):
    task = rows("""
        import threading
        def before_step(model, context):
            if (RANK, context.step) == (1, 2):
                threading.Timer(0.1, os.abort).start()  # as NCCL's watchdog does when it sees the error
                raise RuntimeError("CUDA error: device-side assert triggered")
    """)
    output = pretend(2, task.path, **IN_ORDER).failed()
    assert "in before_step" in output and "CUDA_LAUNCH_BLOCKING=1" in output and "--device cpu" in output


def test_devices_that_cannot_connect_are_named_before_training(pretend, rows):
    task = rows("""
        reduce = torch.distributed.all_reduce
        if RANK:
            torch.distributed.all_reduce = lambda tensor, **more: reduce(tensor, **more) if tensor.is_cpu else time.sleep(600)
    """)
    output = pretend(2, task.path, timeout=2).failed()
    assert all(
        cure in output for cure in ("connecting the devices", "NCCL_DEBUG", "NCCL_SOCKET_IFNAME", "NCCL_P2P_DISABLE")
    )


def test_synchronised_batchnorm_and_averaged_weights_give_the_cpus_result(pretend, rows, tmp_path):
    task = rows("def build_model(options, spec): return network(nn.BatchNorm1d(6))")
    pretend(2, task.path, **IN_ORDER, sync_batchnorm=True, ema_decay=0.5).succeeded()
    task.run(out="cpu", sync_batchnorm=True, ema_decay=0.5).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "cpu")
