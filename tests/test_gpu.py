"""What only an accelerator can show. These skip without one."""

import sys

import pytest
import torch
import toy
from oracle import SGD, plain_loop, plain_sgd, recorded_batches
from processes import EXAMPLES, TASKS, TORCHRUN, assert_close, assert_same_run, checkpoint, command, flags, log_rows
from test_pretend import confidences
from test_recipes import RECIPES, recipe_settings, tiny_language_model  # noqa: F401

COUNT = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
BASE = {**SGD, "batch_size": 12, "micro_batch_size": 4, "epochs": 2}
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not COUNT, reason="needs an accelerator")]


@pytest.fixture
def torchrun(project, tmp_path):
    def torchrun(ranks, task="toy", out="run", check=True, **settings):
        words = flags(
            task=TASKS / f"{task}.py" if isinstance(task, str) else task, out_dir=tmp_path / out, **BASE | settings
        )
        return command(*TORCHRUN, f"--nproc-per-node={ranks}", project / "train.py", *words, check=check).stdout

    return torchrun


def weights(folder):
    return {name: tensor.cpu() for name, tensor in checkpoint(folder)["model"].items()}


def test_the_accelerators_backend_matches_the_plain_loop_on_the_cpu(torchrun, start, tmp_path):
    model = plain_loop(recorded_batches(start, tmp_path, **BASE), plain_sgd)
    assert "on cpu" not in torchrun(min(COUNT, 2), workers=1)
    assert_close(weights(tmp_path / "run"), model.state_dict())


def test_a_run_moves_from_the_accelerator_to_the_cpu_and_back(torchrun, start, tmp_path):
    torchrun(1, max_steps=3, optimizer="adamw", momentum=0)
    start(2, **BASE | {"max_steps": 6, "optimizer": "adamw", "momentum": 0}).succeeded()
    torchrun(1, optimizer="adamw", momentum=0)
    start(1, out="cpu", **BASE | {"optimizer": "adamw", "momentum": 0}).succeeded()
    assert_close(log_rows(tmp_path / "run")[-2], log_rows(tmp_path / "cpu")[-2])


def test_dropout_on_the_accelerator_survives_a_resume_with_lazy_graphs_too(torchrun, tmp_path):
    for task, options in (("toy", {"dropout": 0.3}), ("lazy_graphs", {"oddities": True})):
        torchrun(1, task, f"{task}-whole", **options)
        torchrun(1, task, task, epochs=1, **options)
        torchrun(min(COUNT, 2), task, task, **options)
        assert_same_run(tmp_path / task, tmp_path / f"{task}-whole")


@pytest.mark.parametrize("settings", [{"precision": "bf16"}, {"precision": "fp16"}, {"compile": True}])
def test_half_precision_and_compilation_learn(torchrun, tmp_path, settings):
    torchrun(1, epochs=10, **settings)
    assert log_rows(tmp_path / "run")[-1]["test/accuracy"] > 0.7
    toy.Model(toy.Options()).load_state_dict(weights(tmp_path / "run"), strict=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA's count of waits")
@pytest.mark.parametrize("outputs", ['{"loss": losses}', '{"loss": losses.mean(), "count": (losses >= 0).sum()}'])
def test_a_step_waits_for_the_device_once(torchrun, variant, outputs):
    """Steps 1, 2, 4, 8 and so on also compare checksums of the weights."""
    task = variant(f"""
        import warnings
        warnings.simplefilter("always")
        def build_model(options, spec): return nn.Linear(4, 1)
        def step(model, batch):
            CALLS[True] += 1
            torch.cuda.set_sync_debug_mode("warn" if 20 <= CALLS[True] < 30 else "default")
            losses = model(batch["x"]).square()
            return {outputs}
    """)
    output = torchrun(1, task, samples=480, micro_batch_size=12, optimizer="adamw", momentum=0)
    assert output.count("called a synchronizing") == 10


def test_batches_of_workers_arrive_pinned_even_with_an_expanded_tensor(torchrun, rows):
    task = rows("""
        class Batch(list):
            def to(self, device):
                print("pinned:", all(part.is_pinned() for part in self))
                return [part.to(device) for part in self]
        def collate(samples):
            x, y = torch.utils.data.default_collate(samples)
            return Batch([x[:1].expand_as(x), y])
        def build_collate(options, data, split): return collate
    """)
    output = torchrun(1, task.path, workers=1)
    assert "pinned: True" in output and "pinned: False" not in output


def test_more_ranks_than_devices_is_refused(torchrun):
    if torch.accelerator.current_accelerator().type == "mps":
        pytest.skip("several ranks fall back to the CPU here")
    assert f"--nproc-per-node {COUNT}" in torchrun(COUNT + 1, check=False)


@pytest.mark.skipif(COUNT < 2, reason="needs two accelerators")
def test_synchronised_batchnorm_sees_the_whole_batch(torchrun, variant, tmp_path):
    task = variant("""
        def build_model(options, spec): return nn.Sequential(nn.Flatten(), nn.Linear(32, 4), nn.BatchNorm1d(4))
        def step(model, batch): return {"loss": (model(batch["x"]) - batch["x"][:, 0]).square()}
    """)
    torchrun(2, task, sync_batchnorm=True, drop_last=True, micro_batch_size=6)
    torchrun(1, task, "one", drop_last=True, micro_batch_size=12)
    assert_close(weights(tmp_path / "run"), weights(tmp_path / "one"))


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_learns_on_the_accelerator(start, request, tmp_path, name):
    if name == "lora":
        pytest.importorskip("peft")
    (task, settings), (_, score, low, high) = recipe_settings(name, request), RECIPES[name]
    assert "on cpu" not in start(1, task, device="auto", **settings).wait(180).succeeded()
    assert low <= log_rows(tmp_path / "run")[-1][score] <= high


@pytest.mark.parametrize("name", ["hetero_graph", "hetero_node", "tensor"])
def test_an_example_trains_on_the_accelerator_and_predicts_there_as_on_the_cpu(start, tmp_path, name):
    task = EXAMPLES / f"{name}.py"
    assert "on cpu" not in start(1, task, device="auto", epochs=2, workers=1).wait(180).succeeded()
    for device in ("auto", "cpu"):
        start(1, task, None, "predict.py", [tmp_path / "run"], device=device, output=f"{device}.csv").succeeded()
    assert_close(confidences(tmp_path / "auto.csv"), confidences(tmp_path / "cpu.csv"))


def test_with_the_flag_a_resumed_run_on_the_accelerator_ends_in_the_same_bits(start, tmp_path):
    settings = {**BASE, "task": "lazy_graphs", "device": "auto", "deterministic": True}
    start(out="whole", **settings).succeeded()
    start(**settings | {"epochs": 1}).succeeded()
    start(**settings).succeeded()
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_smoke_passes_beside_a_real_accelerator(project):
    assert (
        "smoke: PASSED" in command(sys.executable, project / "smoke.py", "--task", EXAMPLES / "hetero_graph.py").stdout
    )
