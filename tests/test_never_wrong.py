"""Ordinary research code gives what a careful plain loop gives, or is refused by name."""

import os
import re

import pytest
import schedulefree
import torch
from oracle import plain_in_order, plain_val_loss
from processes import assert_close, assert_same_run, checkpoint, log_rows


def weights(tmp_path, out="run"):
    return checkpoint(tmp_path / out)["model"]


@pytest.mark.parametrize("trains_first", [False, True], ids=["thaws", "freezes"])
def test_a_layer_that_an_optimizer_hook_thaws_or_freezes_is_followed_across_a_resume(rows, tmp_path, trains_first):
    task = rows(f"""
        def build_model(options, spec):
            model = network()
            model[0].requires_grad_({trains_first})
            model.steps = nn.Buffer(torch.zeros(()))
            return model
        def switch(model, *_):
            model.steps += 1
            if model.steps == 3:
                model[0].requires_grad_(not {trains_first})
        def build_optimizer(model, config):
            optimizer = torch.optim.SGD(model.parameters(), config.lr)
            optimizer.register_step_post_hook(lambda *_: switch(model))
            return optimizer
    """)
    task.run(3, max_steps=5).succeeded()
    task.run(2, micro_batch_size=3).succeeded()
    assert_close(weights(tmp_path), plain_in_order(task, after=task.switch).state_dict())


THAWING = """
    def build_model(options, spec):
        model = network()
        model[0].requires_grad_(False)
        return model
"""


def test_the_default_optimizer_trains_a_thawed_layer(rows, tmp_path):
    task = rows(THAWING + "    def before_step(model, context): model[0].requires_grad_(context.step >= 4)")
    task.run(optimizer="adamw", lr=0.01, weight_decay=0.1).succeeded()
    model = task.build_model(None, None)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    plain_in_order(task, model, [optimizer], before=lambda model, step: model[0].requires_grad_(step >= 4))
    assert_close(weights(tmp_path), model.state_dict())


REFUSED = {
    "a thaw inside step": (
        THAWING
        + "    def step(model, batch, context):\n        model[0].requires_grad_(context.step > 1)\n        return rows.step(model, batch)",
        "0.bias was unfrozen inside step|Do it in before_step",
    ),
    "a thaw that no optimizer holds": (
        THAWING + "    def build_optimizer(model, config): return torch.optim.SGD(model[2].parameters(), 0.1)\n"
        "    def before_step(model, context): model[0].requires_grad_(context.step > 1)",
        "0.weight, 0.bias was unfrozen, but no optimizer holds it",
    ),
    "a layer made mid-run": (
        "def before_step(model, context):\n    if context.step == 1: model[2] = nn.Linear(6, 1)",
        "2.weight, 2.bias was made or replaced",
    ),
    "parameters outside the model": (
        "def build_optimizer(model, config): return torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(1))])",
        "outside the model",
    ),
    "a scheduler of its own": (
        "def build_optimizer(model, config):\n"
        "    return torch.optim.lr_scheduler.LambdaLR(torch.optim.SGD(model.parameters()), lambda step: step / 4).optimizer",
        "build_scheduler",
    ),
    "a rate set by hand": (
        "def build_optimizer(model, config):\n    global OPTIMIZER\n    OPTIMIZER = torch.optim.SGD(model.parameters())\n    return OPTIMIZER\n"
        "def before_step(model, context):\n    if context.step == 5: OPTIMIZER.param_groups[0]['lr'] /= 10",
        "build_scheduler",
    ),
    "LBFGS": (
        "def build_optimizer(model, config): return torch.optim.LBFGS(model.parameters())",
        "LBFGS needs a closure",
    ),
    "max_norm": (
        "def build_model(options, spec): return nn.Sequential(nn.Embedding(9, 4, max_norm=0.5), network())\n"
        "def step(model, batch): return rows.step(model, [(batch[1] * 1000).long() % 9, batch[1]])",
        "replicas differ in|0.weight",
    ),
    "weights that change on one rank, late": (
        "def before_step(model, context):\n    if context.step == 10: model[0].bias.data += RANK",
        "replicas differ in|0.bias",
    ),
    "a buffer that follows the samples": (
        "def build_model(options, spec):\n    model = network()\n    model.centre = nn.Buffer(torch.zeros(4))\n    return model\n"
        "def step(model, batch):\n    if model.training: model.centre.data.lerp_(batch[0].mean(0), 0.1)\n    return rows.step(model, batch)",
        "replicas differ in|centre|--allow-local",
    ),
    "outputs of unequal width": (
        "def step(model, batch): return rows.step(model, batch) | {'_wide': torch.ones(len(batch[0]), len(batch[0]))}\n"
        "def metrics(outputs): return {'all': outputs['_wide'].all(-1).float().mean()}",
        "KeyError: '_wide'|shape differs between micro-batches|return a list of rows",
    ),
    "a gradient in step": (
        "def step(model, batch):\n    x = batch[0].requires_grad_()\n"
        "    return {'loss': torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square()}",
        "@torch.enable_grad()",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_followed_is_refused_by_name(rows, name):
    source, expected = REFUSED[name]
    output = rows(source).run().failed()
    assert all(output.count(part) == 1 for part in expected.split("|")) and "Done" not in output, output


TEACHER = """
    def build_model(options, spec):
        return nn.ModuleDict({"student": network(), "teacher": network().requires_grad_(False)})
    def follow(model, *_):
        for teacher, student in zip(model["teacher"].parameters(), model["student"].parameters()):
            teacher.data.lerp_(student.data, 0.3)
    def step(model, batch):
        if model.training:
            follow(model)
        return {"loss": (model["student"](batch[0]) - model["teacher"](batch[0]) - batch[1][:, None]).square()}
"""


def test_a_teacher_that_moves_in_step_is_right_with_an_idle_rank_and_refused_with_accumulation(rows, tmp_path):
    task = rows(TEACHER)
    task.run(3).succeeded()
    assert_close(weights(tmp_path), plain_in_order(task).state_dict())
    assert "The forward pass changes teacher.0" in task.run(1, out="cut", micro_batch_size=3).failed()


def accumulating(task, size):
    """A plain loop's weights, when each forward pass has at most `size` samples."""

    def loss(model, batch, step):
        parts = zip(batch[0].split(size), batch[1].split(size), strict=True)
        return torch.cat([task.step(model, part)["loss"] for part in parts]).mean()

    return plain_in_order(task, loss=loss).state_dict()


def test_spectral_norm_iterates_as_in_an_accumulating_loop_or_once_a_step_if_deterministic(rows, tmp_path):
    task = rows("""
        def build_model(options, spec):
            model = network()
            torch.manual_seed(0)
            nn.utils.parametrizations.spectral_norm(model[0])
            return model
    """)
    task.run(2, micro_batch_size=2, deterministic=True).succeeded()
    assert_close(weights(tmp_path), plain_in_order(task).state_dict())
    task.run(1, out="one", micro_batch_size=2).succeeded()
    assert_close(weights(tmp_path, "one"), accumulating(task, 2))


def test_a_models_own_train_method_decides_what_trains(rows, tmp_path):
    task = rows("""
        class KeepsItsNorm(nn.Sequential):
            def train(self, mode=True):
                super().train(mode)[1].eval()
                return self
        def build_model(options, spec): return KeepsItsNorm(*network(nn.BatchNorm1d(6)))
    """)
    task.run().succeeded()
    assert_close(weights(tmp_path), plain_in_order(task, task.build_model(None, None).train()).state_dict())


def test_a_frozen_part_gets_its_training_mode_when_it_is_unfrozen_also_across_a_resume(rows, tmp_path):
    task = rows("""
        def build_model(options, spec):
            backbone = seeded(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0))).requires_grad_(False).eval()
            return nn.Sequential(backbone, network())
        def before_step(model, context): model[0].requires_grad_(context.step >= 3)
        def step(model, batch, context):
            assert model[0][1].training == (context.split == "train" and context.step >= 3)
            return rows.step(model, batch)
    """)
    task.run(1, max_steps=2).succeeded()
    task.run(2, max_steps=5).succeeded()
    assert "from step 5" in task.run(1).succeeded()


def test_a_frozen_part_stays_in_evaluation_mode_and_a_pretrained_one_gets_its_dropout(rows, tmp_path):
    task = rows("""
        def build_model(options, spec):
            backbone = seeded(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))).requires_grad_(False)
            backbone[1].running_mean += 0.7
            return nn.Sequential(backbone, network(nn.Dropout(0.0))).eval()
        def step(model, batch):
            assert model[1][1].training == model.training
            return rows.step(model, batch)
    """)
    assert "These parts came in evaluation mode, and stay so: 0\n" in task.run().succeeded()
    model = task.build_model(None, None).train()
    model[0].eval()
    assert_close(weights(tmp_path), plain_in_order(task, model).state_dict())


def test_batchnorm_that_was_singled_out_stays_frozen_and_any_other_is_announced(rows, tmp_path):
    output = rows("def build_model(options, spec): return network(nn.BatchNorm1d(6).eval())").run().succeeded()
    assert "stay so: 1\n" in output and "BatchNorm sees" not in output and not weights(tmp_path)["1.running_mean"].any()
    task = rows("def build_model(options, spec): return network(nn.BatchNorm1d(6))", name="other")
    assert task.run(out="two").succeeded().count("BatchNorm sees 4 samples of each batch of 8") == 1
    assert "BatchNorm sees" not in task.run(1, out="one").succeeded()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_no_rank_calls_step_on_a_batch_that_one_rank_cannot_read(rows, tmp_path, precision):
    task = rows("""
        def step(model, batch, context):
            assert context.split == "val" or context.step % 4 != 2
            return rows.step(model, batch)
        def batch_loss(outputs): return outputs["loss"].mean() / 64
    """)
    output = task.run(env={"BROKEN": "train:21"}, skip_bad_steps=3, precision=precision).succeeded()
    assert output.count("That was in reading train sample 21.") == 3 and checkpoint(tmp_path / "run")["bad_steps"] == 3
    assert all(row["train/skipped"] >= 1 / 4 for row in log_rows(tmp_path / "run"))


def test_an_optimizers_noise_is_one_processs(rows, tmp_path):
    task = rows("""
        class Noisy(torch.optim.SGD):
            def step(self):
                super().step()
                for parameter in self.param_groups[0]["params"]:
                    parameter.data += 0.01 * torch.randn_like(parameter)
        def build_optimizer(model, config): return Noisy(model.parameters(), config.lr)
    """)
    task.run(1, out="one").succeeded()
    task.run(3).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "one")
    assert not weights(tmp_path)["0.bias"].allclose(plain_in_order(task)[0].bias, atol=1e-3)


@pytest.mark.parametrize("graphs", [False, True])
def test_start_up_opens_no_file_that_workers_would_share(rows, tmp_path, graphs):
    """Lazy layers, the scan of graphs, and the fingerprint all read samples."""
    task = rows(f"""
        from torch_geometric.data import Data
        class Records(Rows):
            opened_by = None
            def __getitem__(self, index):
                self.opened_by = self.opened_by or os.getpid()
                assert self.opened_by == os.getpid(), "another process opened the file"
                x, y = super().__getitem__(index)
                return Data(x=x[None], y=y) if {graphs} else (x, y)
        def load_data(options):
            records = Records("train", 26, 0)
            return {{"train": records, "val": torch.utils.data.Subset(records, range(7))}}
        def build_model(options, spec): return nn.LazyLinear(1)
        def step(model, batch): return rows.step(model, (batch.x, batch.y) if {graphs} else batch)
    """)
    assert "Done" in task.run(workers=2).succeeded()


def test_the_warm_up_leaves_no_trace_in_caches_counters_or_weights(rows, tmp_path):
    task = rows("""
        class Remembering(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer, self.first, self.seen = nn.LazyLinear(1), None, []
                self.offset, self.calls = nn.Parameter(torch.zeros(1)), nn.Buffer(torch.zeros(()))
            def forward(self, x):
                if self.training and self.first is None and torch.is_grad_enabled():
                    assert (self.seen, self.calls, self.offset) == ([], 0, 0) and not hasattr(self, "mark")
                    print("clean")
                self.first, self.mark = x, 1
                self.seen.append(len(x))
                self.calls += 1
                self.offset.data += not torch.is_grad_enabled()
                return self.layer(x) + self.offset
        def build_model(options, spec): return Remembering()
    """)
    assert "clean" in task.run(1, epochs=1).succeeded()


def test_a_schedule_free_optimizer_is_scored_and_saved_at_its_result(rows, tmp_path):
    task = rows("""
        import schedulefree
        def build_optimizer(model, config): return schedulefree.AdamWScheduleFree(model.parameters(), lr=config.lr)
    """)
    task.run(3, max_steps=6, lr=0.05).succeeded()
    task.run(2, lr=0.05).succeeded()
    model = task.build_model(None, None)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.05)
    optimizer.train()
    plain_in_order(task, model, [optimizer])
    optimizer.eval()
    assert_close(weights(tmp_path), model.state_dict())
    assert_close(log_rows(tmp_path / "run")[-1]["val/loss"], plain_val_loss(task, model))


def test_an_optimizer_that_sets_its_own_rate_trains(rows, tmp_path):
    task = rows("""
        from transformers.optimization import Adafactor
        def build_optimizer(model, config): return Adafactor(model.parameters(), lr=None, relative_step=True)
    """)
    task.run(max_steps=6).succeeded()
    task.run().succeeded()
    model = task.build_model(None, None)
    assert_close(weights(tmp_path), plain_in_order(task, model, [task.build_optimizer(model, None)]).state_dict())
    assert "train/lr" not in log_rows(tmp_path / "run")[0]


def test_a_cache_may_grow_on_one_rank_and_constant_buffers_are_not_sent(rows, tmp_path):
    task = rows("""
        def build_model(options, spec):
            model = network()
            model.ramp, model.table = nn.Buffer(torch.zeros(0), persistent=False), nn.Buffer(torch.ones(2**19))
            return model
        def step(model, batch):
            longest = int(batch[0].abs().max() * 50)
            if len(model.ramp) < longest:
                model.ramp = torch.arange(longest) / 100
            return rows.step(model, [batch[0] + model.ramp[:4] * model.table[0], batch[1]])
        def counted(function):
            return lambda tensors, *rest, **more: print(NOTE) or function(tensors, *rest, **more)
        def before_step(model, context):
            global NOTE
            NOTE = "sent a buffer" if context.step < 11 else "sent the best weights, after the last step"
            if context.step == 1:
                torch.distributed._broadcast_coalesced = counted(torch.distributed._broadcast_coalesced)
                send = torch.distributed.broadcast
                torch.distributed.broadcast = lambda t, *a: (counted(send) if t.nbytes > 2**20 else send)(t, *a)
    """)
    assert "sent a buffer" not in task.run(3).succeeded()
    assert_close(weights(tmp_path), plain_in_order(task).state_dict())


CENTRED = """
    def build_model(options, spec):
        model = network()
        model.centre = nn.Buffer(torch.zeros(4))
        return model
    def step(model, batch, context=None):
        outputs = rows.step(model, [batch[0] - model.centre, batch[1]])
        sums = torch.cat([batch[0].sum(0), torch.ones(1) * len(batch[0])]) * (not (context and context.is_repeat))
        if model.training and %s and torch.distributed.is_initialized():
            torch.distributed.all_reduce(sums)
        if model.training and sums[4]:
            model.centre.lerp_(sums[:4] / sums[4], 0.2)
        return outputs
"""


def test_a_layer_that_pools_its_own_buffers_over_ranks_trains_with_an_idle_rank(rows, tmp_path):
    task = rows(CENTRED % True)
    task.run(3).succeeded()
    assert_close(weights(tmp_path), plain_in_order(task).state_dict())


def test_buffers_that_are_local_by_intent_are_rank_zeros_and_resume(rows, tmp_path):
    task = rows(CENTRED % False)
    task.run(1, out="cut", micro_batch_size=4).succeeded()
    assert_close(weights(tmp_path, "cut"), accumulating(task, 4))
    task.run(out="unbroken", allow_local=True).succeeded()
    task.run(max_steps=6, allow_local=True).succeeded()
    task.run(allow_local=True).succeeded()
    assert_close(weights(tmp_path), weights(tmp_path, "unbroken"))


def test_evaluation_keeps_no_graph(rows, tmp_path):
    task = rows("""
        import weakref
        KEPT = []
        @torch.enable_grad()
        def step(model, batch):
            x = batch[0].clone().requires_grad_()
            energy = model(x)[:, 0]
            force = torch.autograd.grad(energy.sum(), x, create_graph=True)[0]
            KEPT.append(weakref.ref(x))
            return {"loss": (energy - batch[1]).square() + force.square().mean(1), "_energy": energy}
        def metrics(outputs):
            return {"alive": sum(ref() is not None for ref in KEPT), "has_graph": outputs["_energy"].requires_grad}
    """)
    task.run(1, micro_batch_size=1).succeeded()
    assert [(row["val/alive"], row["val/has_graph"]) for row in log_rows(tmp_path / "run")] == [(0, 0)] * 3
    assert_close(weights(tmp_path), plain_in_order(task).state_dict())


@pytest.mark.parametrize("optimizer", ["SGD", "SparseAdam"])
def test_sparse_gradients_match_the_plain_loop_with_a_table_that_some_ranks_do_not_use(rows, tmp_path, optimizer):
    task = rows(f"""
        def build_model(options, spec):
            return seeded(nn.ModuleList([nn.Embedding(9, 4, sparse=True), nn.Embedding(1, 4, sparse=True), network()]))
        def step(model, batch):
            x, is_rare = batch[0] + model[0]((batch[1] * 1000).long() % 9), batch[0][:, 0] > 1
            if is_rare.any():
                x = x + is_rare[:, None] * model[1](torch.zeros(len(x), dtype=torch.long))
            return rows.step(model[2], [x, batch[1]])
        def build_optimizer(model, config):
            return [torch.optim.{optimizer}(list(model[:2].parameters()), 0.1), torch.optim.SGD(model[2].parameters(), 0.1)]
    """)
    task.run(3, micro_batch_size=2, clip_norm=0.5).succeeded()
    model = task.build_model(None, None)
    optimizers = task.build_optimizer(model, None)

    def clip(*_):
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        norm = sum(gradient.to_dense().square().sum() for gradient in gradients).sqrt()
        for gradient in gradients:
            gradient.mul_(min(1, 0.5 / (norm.item() + 1e-6)))

    optimizers[0].register_step_pre_hook(clip)
    assert_close(weights(tmp_path), plain_in_order(task, model, optimizers).state_dict())


WRAPPERS = {
    "a dataclass": "make_dataclass('Batch', ['x'], frozen=True)(x)",
    "a mapping": "UserDict(x=x)",
    "a namespace": "SimpleNamespace(x=x)",
    "an object": "Own(x)",
    "a NumPy array": "[x.numpy()]",
    "a table with a Unix time": "[torch.cat([torch.full((len(x), 1), 1.7e9), x], 1)]",
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_other_data_is_refused_on_another_rank_and_on_resuming_in_any_kind_of_batch(rows, name):
    task = rows(f"""
        from collections import UserDict
        from dataclasses import make_dataclass
        from types import SimpleNamespace
        class Own:
            def __init__(self, x): self.x = x
        def load_data(options):
            return {{"train": list(table(26, RANK * int(os.environ.get("BY_RANK", 0)) + int(os.environ.get("SEED", 0)))[0])}}
        def build_collate(options, data, split):
            return lambda samples: (lambda x: {WRAPPERS[name]})(torch.stack(samples))
        def step(model, batch): return {{"loss": model(torch.ones(1, 4))}}
    """)
    assert "ranks disagree" in task.run(out="other", env={"BY_RANK": 1}).failed()
    task.run(1, epochs=1).succeeded()
    assert re.search("(?s)cannot resume.*train data", task.run(1, env={"SEED": 5}).failed())


def test_an_option_that_torchrun_would_mistake_and_options_with_slots_work(project, rows, tmp_path):
    from processes import command, sys

    task = rows("from dataclasses import dataclass\n@dataclass(slots=True)\nclass Options:\n    r: int = 1")
    words = f"ARGS=--task {task.path} --r 3 --epochs 1 --device cpu --out-dir {tmp_path / 'run'}"
    command("make", "train", "NPROC=2", f"PYTHON={sys.executable}", words, cwd=project, env={"MAKEFLAGS": ""})
    assert checkpoint(tmp_path / "run")["settings"]["r"] == 3


def test_the_start_names_the_settings_file_and_all_that_is_not_a_default(rows, tmp_path):
    (tmp_path / "example.yaml").write_text("weight_decay: 0.05\nseed: 0")
    [line] = [
        line for line in rows().run(1, config=tmp_path / "example.yaml").succeeded().splitlines() if "Settings" in line
    ]
    assert f"{tmp_path}{os.sep}example.yaml" in line and "weight_decay 0.05" in line and "seed" not in line
