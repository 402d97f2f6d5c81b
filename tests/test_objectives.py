"""Each way to state an objective or a schedule matches a plain loop on three ranks, with accumulation and a resume."""

import json
import re
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from oracle import plain_in_order, plain_val_loss
from processes import assert_close, checkpoint, log_rows
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from ddp_extras.averaging import MovingAverage

STOPPING = """
    import signal
    own_before_step = globals().get("before_step", lambda model, context: None)
    def before_step(model, context):
        own_before_step(model, context)
        if context.step + 1 == int(os.environ.get("STOP", -1)):
            signal.raise_signal(signal.SIGTERM)
"""


@pytest.fixture
def trained(rows, tmp_path):
    """Six steps on three ranks, which accumulate unevenly and idle in the short batch, then the rest on two."""

    def trained(source, **settings):
        task = rows(source + STOPPING)
        assert "Stopped and saved at step 6" in task.run(3, env={"STOP": 6}, micro_batch_size=2, **settings).failed()
        task.output = task.run(2, micro_batch_size=3, **settings).succeeded()
        task.weights, task.log = checkpoint(tmp_path / "run")["model"], log_rows(tmp_path / "run")
        return task

    return trained


BATCH_LOSSES = {
    "contrastive": """
    def build_model(options, spec):
        model = seeded(nn.ModuleList([nn.Linear(2, 3), nn.Linear(2, 3)]))
        model.scale = nn.Parameter(torch.tensor(1.5))
        return model
    def step(model, batch): return {"_a": model[0](batch[0][:, :2]), "_b": model[1](batch[0][:, 2:]), "scale": model.scale * 1}
    def batch_loss(outputs):
        scores = outputs["_a"] @ outputs["_b"].T * outputs["scale"].mean()
        return nn.functional.cross_entropy(scores, torch.arange(len(scores)))
""",
    "Cox, with a term that follows the batch's order": """
    def step(model, batch): return {"_risk": model(batch[0])[:, 0], "_time": batch[1]}
    def batch_loss(outputs):
        risk = outputs["_risk"][outputs["_time"].argsort(descending=True)]
        cox, smooth = (risk.logcumsumexp(0) - risk).mean(), outputs["_risk"].diff().square().mean()
        return {"loss": cox + 0.1 * smooth, "cox": cox}
""",
    "two counts, and a list of ragged rows": """
    def step(model, batch):
        hidden = model[0](batch[0])
        return {"error": (model(batch[0])[:, 0] - batch[1]).abs(), "_rows": [h[: 1 + int(y > 0)] for h, y in zip(hidden, batch[1])]}
    def batch_loss(outputs): return outputs["error"].mean() + torch.cat(outputs["_rows"]).square().mean()
""",
    "a scalar loss from step, and a masked output": """
    def step(model, batch):
        out = model(batch[0])[:, 0]
        return {"loss": model[0].weight.square().mean(), "_out": out.masked_fill(batch[1] > 1, -torch.inf)}
    def batch_loss(outputs): return outputs["loss"].mean() + outputs["_out"].exp().mean()
""",
    "spectral norm, whose buffers the replay must not update twice": """
    def build_model(options, spec):
        model = network()
        torch.manual_seed(0)
        nn.utils.parametrizations.spectral_norm(model[0])
        return model
    def step(model, batch):
        batch[0].mul_(2)  # in place, as people do
        return {"_out": model(batch[0])[:, 0], "_y": batch[1]}
    def batch_loss(outputs): return (outputs["_out"] - outputs["_y"]).var()
""",
}


@pytest.mark.parametrize("name", BATCH_LOSSES)
def test_a_batch_loss_has_one_processs_gradient_and_validates_in_whole_batches(trained, name):
    task = trained(
        BATCH_LOSSES[name] + "    def load_data(options): return {'train': Rows('', 26, 0), 'val': Rows('', 11, 1)}",
        deterministic="spectral" in name,  # so that its buffers are updated once a batch, as in the plain loop
    )

    def loss(model, batch, step=None):
        result = task.batch_loss(task.step(model, batch))
        return result["loss"] if isinstance(result, dict) else result

    model = plain_in_order(task, loss=loss)
    assert_close(task.weights, model.state_dict())
    x, y = task.table(11, 1)
    expected = (8 * loss(model.eval(), [x[:8], y[:8]]) + 3 * loss(model, [x[8:], y[8:]])) / 11
    assert_close(task.log[-1]["val/loss"], expected.item())
    assert "Cox" not in name or 0 < task.log[-1]["train/cox"] < task.log[-1]["train/loss"]


def test_a_batch_loss_replays_dropout_and_batchnorm_as_one_rank_a_micro_batch_has_them(rows, tmp_path):
    task = rows("""
        def build_model(options, spec): return network(nn.BatchNorm1d(6), nn.Dropout(0.3))
        def step(model, batch): return {"_out": model(batch[0])[:, 0]}
        def batch_loss(outputs): return outputs["_out"].logsumexp(0)
    """)
    for ranks in (1, 2):
        task.run(ranks, out=str(ranks), micro_batch_size=4, drop_last=True).succeeded()
    one, two = (checkpoint(tmp_path / name)["model"] for name in "12")
    assert_close(
        {name: one[name] for name in one if name.endswith(("weight", "bias"))},
        {n: two[n] for n in two if n.endswith(("weight", "bias"))},
    )
    assert (one["1.num_batches_tracked"], two["1.num_batches_tracked"]) == (18, 9)


def test_under_fp16_a_batch_loss_keeps_gradients_too_small_for_half_precision(rows, tmp_path):
    task = rows("""
        def step(model, batch): return {"_out": model(batch[0])}
        def batch_loss(outputs): return 1e-7 * (outputs["_out"] @ outputs["_out"].T).mean()
    """)
    task.run(precision="fp16", lr=1e6, max_steps=1).succeeded()
    model = task.build_model(None, None)
    task.batch_loss(task.step(model, [task.table(26, 0)[0][:8]])).backward()
    moved = model[0].weight - checkpoint(tmp_path / "run")["model"]["0.weight"]
    assert (moved - 1e6 * model[0].weight.grad).norm() < 0.01 * moved.norm()


QUEUE_AND_TEACHER = """
    def build_model(options, spec):
        model = nn.ModuleDict({"student": network(), "teacher": network().requires_grad_(False)})
        model.queue, model.seen = nn.Buffer(torch.zeros(11)), nn.Buffer(torch.zeros(26))
        return model
    def step(model, batch):
        keys, memory = model["teacher"](batch[0])[:, 0] + batch[1], model.queue @ torch.linspace(0, 0.3, 11)
        return {"loss": (model["student"](batch[0])[:, 0] - keys + memory).square(), "_keys": keys}
    def after_step(model, outputs, context):
        assert not outputs["loss"].requires_grad
        model.queue = torch.cat([model.queue, outputs["_keys"]])[-11:]  # so the order matters
        model.seen[context.samples] += outputs["loss"] / (1 + context.step)
        for teacher, student in zip(model["teacher"].parameters(), model["student"].parameters()):
            teacher.lerp_(student, 0.3)
"""


def plain_with_after_step(task, skip=(), average=None):
    outputs = {}

    def loss(model, batch, step):
        outputs.update(task.step(model, batch))
        return task.batch_loss(outputs) if hasattr(task, "batch_loss") else outputs["loss"].mean()

    @torch.no_grad()
    def after(model, step):
        samples = list(range(26))[step % 4 * 8 :][:8]
        if samples[0] not in skip:
            detached = {name: value.detach() for name, value in outputs.items()}
            task.after_step(model, detached, SimpleNamespace(step=step, samples=samples))
        if average:
            average.update_parameters(model)

    return plain_in_order(task, loss=loss, after=after, skip=skip).state_dict()


@pytest.mark.parametrize(
    "more, settings",
    [
        ("", {}),
        ("    def batch_loss(outputs): return outputs['loss'].logsumexp(0) / 4", {"deterministic": True}),
        ("    def sample_sizes(data, split): return [1 + 400 * (n % 3) for n in range(len(data[split]))]", {}),
    ],
    ids=["alone", "batch_loss", "sizes"],
)
def test_after_step_gets_the_whole_batch_once_and_in_order(trained, more, settings):
    task = trained(QUEUE_AND_TEACHER + more, **settings)
    assert_close(task.weights, plain_with_after_step(task))


def test_the_average_has_what_after_step_did_in_the_same_step(trained):
    task = trained(QUEUE_AND_TEACHER, ema_decay=0.8)
    average = AveragedModel(task.build_model(None, None), multi_avg_fn=get_ema_multi_avg_fn(0.8))
    plain_with_after_step(task, average=average)
    assert_close(task.weights, average.module.state_dict())


def test_after_step_misses_a_skipped_step_and_draws_alike_on_all_ranks(rows, tmp_path):
    task = rows(
        QUEUE_AND_TEACHER
        + """
    own_after_step = after_step
    def after_step(model, outputs, context):
        own_after_step(model, outputs, context)
        print(f"drew {context.step} {torch.rand(()).item()}\\n", end="", flush=True)
"""
    )
    output = task.run(3, env={"NAN": "train:21"}, skip_bad_steps=3).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_with_after_step(task, skip=[16]))
    assert sorted(Counter(re.findall(r"drew \d+ (\S+)", output)).values()) == [3] * 9


def test_a_scalar_loss_with_its_count_and_logged_numbers_are_means_over_items(trained):
    task = trained("""
    def step(model, batch):
        errors = (model(batch[0]) - batch[0])[batch[0] > 0.5]  # some micro-batches have none, and their mean is NaN
        return {"loss": errors.square().sum() / len(errors), "count": len(errors), "size": errors.abs().mean().item()}
""")
    model = plain_in_order(task)
    assert_close(task.weights, model.state_dict())
    expected = task.step(model, task.table(7, 1))
    assert_close([task.log[-1]["val/loss"], task.log[-1]["val/size"]], [expected["loss"].item(), expected["size"]])


def test_context_gives_the_step_split_and_epoch_and_before_step_runs_once_a_step(trained, tmp_path):
    task = trained("""
    def describe(data): return {"unit": 0.5}
    def load_data(options): return {"train": Rows("", 26, 0), "validation": Rows("", 7, 1), "test": Rows("", 3, 2)}
    def before_step(model, context): model[0].bias.data *= 1 - context.step / 100
    def step(model, batch, context):
        weight = context.spec["unit"] + context.step / context.total_steps + context.epoch
        return {"loss": rows.step(model, batch)["loss"] * (weight / 4 if context.split == "train" else 1), "_name": [context.split] * len(batch[0])}
    def metrics(outputs, context):
        where = f"{context.step} {context.epoch} {context.out_dir.name} {len(context.data['train'])} {context.model.training}"
        return {"said": f"{where}\\n=" + ",".join(outputs["_name"][:2])}
""")
    model = plain_in_order(
        task,
        before=lambda model, step: model[0].bias.data.mul_(1 - step / 100),
        loss=lambda model, batch, step: task.rows.step(model, batch)["loss"].mean() * (0.5 + step / 12 + step // 4) / 4,
    )
    assert_close(task.weights, model.state_dict())
    said = [row.get("val/said") or row["test/said"] for row in task.log]
    assert said == [
        f"{n} run 26 False\n={split},{split}"
        for n, split in [("4 0", "val"), ("8 1", "val"), ("12 2", "val"), ("12 2", "test")]
    ]
    events = [e for file in (tmp_path / "run" / "tensorboard").iterdir() for e in EventFileLoader(str(file)).Load()]
    assert [v.tensor.string_val[0].decode() for e in events for v in e.summary.value if "said" in v.tag] == said


def by_factor(factor):
    return lambda optimizer: lr_scheduler.LambdaLR(optimizer, factor)


SCHEDULES = {
    "linear": ({"schedule": "linear"}, "", lambda o: lr_scheduler.LinearLR(o, 1, 0, 12)),
    "cosine to a floor": (
        {"schedule": "cosine", "min_lr": 0.02},
        "",
        lambda o: lr_scheduler.CosineAnnealingLR(o, 12, 0.02),
    ),
    "wsd": ({"schedule": "wsd", "warmup_steps": 2}, "", by_factor(lambda s: [0.5, *[1] * 9, 2 / 3, 1 / 3, 0][s])),
    "step to a floor": (
        {"schedule": "step", "decay_every": 1, "min_lr": 0.005},
        "",
        by_factor(lambda s: [1, 0.1, 0.05, 0][s // 4]),
    ),
    "torch's": (
        {},
        "torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, config.total_steps)",
        lambda o: lr_scheduler.OneCycleLR(o, 0.2, 12),
    ),
    "Hugging Face's": (
        {},
        "__import__('transformers').get_linear_schedule_with_warmup(optimizer, config.epoch_steps, config.total_steps)",
        by_factor(lambda s: s / 4 if s < 4 else (12 - s) / 8),
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_of_two_optimizers_follows_the_schedule_and_the_log_has_the_rate_used(trained, name):
    settings, own, plain = SCHEDULES[name]
    source = f"    def build_scheduler(optimizer, config): return {own}\n" if own else ""
    source += "    def build_optimizer(model, config): return [torch.optim.SGD(model[n].parameters(), 0.1, n / 4) for n in (0, 2)]"
    task = trained(source, **settings)
    model, rates = task.build_model(None, None), []
    optimizers = task.build_optimizer(model, None)
    schedulers = [plain(optimizer) for optimizer in optimizers]

    def after(model, step):
        rates.append(optimizers[0].param_groups[0]["lr"])
        for scheduler in schedulers:
            scheduler.step()

    assert_close(task.weights, plain_in_order(task, model, optimizers, after=after).state_dict())
    assert_close([row["train/lr"] for row in task.log], rates[3::4])


@pytest.mark.parametrize("own", [False, True])
def test_a_plateau_lowers_the_rate_on_the_best_by_score(trained, own):
    source = "    def build_scheduler(optimizer, config): return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, 'max', 0.5, 1)"
    built_in = {"schedule": "plateau", "decay_every": 1, "decay_factor": 0.5}
    task = trained(source if own else "", validate_every_steps=1, best_mode="max", **{} if own else built_in)
    model = task.build_model(None, None)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 1)
    plain_in_order(task, model, [optimizer], after=lambda model, step: plateau.step(plain_val_loss(task, model)))
    assert_close(task.weights, model.state_dict())
    assert task.log[-1]["train/lr"] < 0.03


def test_averaged_weights_are_the_ones_validated_saved_and_scored(trained, start, tmp_path):
    task = trained("", ema_decay=0.8)
    model = task.build_model(None, None)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    plain_in_order(task, model, after=lambda model, step: average.update_parameters(model))
    assert_close(task.weights, average.module.state_dict())
    assert_close(checkpoint(tmp_path / "run")["unaveraged_model"], model.state_dict())
    scored = start(2, task.path, None, "predict.py", [tmp_path / "run" / "last.pt", "--score"]).succeeded()
    expected = plain_val_loss(task, average.module)
    assert_close([task.log[-1]["val/loss"], json.loads(scored.splitlines()[-1])["val/loss"]], [expected] * 2)


def test_the_average_covers_batchnorms_statistics_and_the_older_weight_norm(rows, tmp_path):
    task = rows("""
        def build_model(options, spec):
            model = network(nn.BatchNorm1d(6))
            nn.utils.weight_norm(model[3])
            return model
    """)
    task.run(1, ema_decay=0.8).succeeded()
    expected = {}

    def after(model, step):
        for name, value in model.state_dict().items():
            expected[name] = 0.8 * expected[name] + 0.2 * value if step and value.is_floating_point() else value.clone()

    with pytest.warns(FutureWarning, match="weight_norm"):
        plain_in_order(task, after=after)
    assert_close(checkpoint(tmp_path / "run")["model"], expected)


def test_the_average_of_bfloat16_weights_moves_by_less_than_their_last_digit_across_a_resume():
    model = torch.nn.Linear(1, 1, bias=False).bfloat16()
    torch.nn.init.ones_(model.weight)
    average = MovingAverage(model, 0.999)
    average.update_parameters(model)
    torch.nn.init.constant_(model.weight, 2)
    for _ in range(500):
        resumed = MovingAverage(average.module, 0.999)
        resumed.load_state_dict(average.state_dict())
        resumed.update_parameters(model)
        average = resumed
    assert average.module.weight.item() == torch.tensor(2 - 0.999**500).bfloat16().item()


def test_weight_decay_can_leave_out_norms_and_biases(trained):
    task = trained(
        "    def build_model(options, spec): return network(nn.LayerNorm(6))",
        weight_decay=0.5,
        weight_decay_on="matrices",
    )
    model = task.build_model(None, None)
    others = [model[0].bias, *model[1].parameters(), model[3].bias]
    optimizer = torch.optim.SGD(
        [{"params": [model[0].weight, model[3].weight], "weight_decay": 0.5}, {"params": others}], 0.1
    )
    assert_close(task.weights, plain_in_order(task, model, [optimizer]).state_dict())


def test_evaluation_needs_no_loss_when_another_score_decides(rows):
    task = rows(
        "def step(model, batch): return rows.step(model, batch) if model.training else {'size': model(batch[0]).abs()}"
    )
    assert "val/loss is not logged" in task.run().failed()
    assert "val/size" in task.run(best_by="val/size", best_mode="min", accept_changes=True).succeeded()


def test_a_row_every_few_steps_needs_no_validation_or_checkpoint(rows, tmp_path):
    task = rows()
    task.run(3, log_every=3, keep=99).succeeded()
    log, losses = log_rows(tmp_path / "run"), []
    assert [(row["step"], "val/loss" in row) for row in log] == [(s, s % 4 == 0) for s in (3, 4, 6, 8, 9, 12)]
    assert sorted(int(path.stem[5:]) for path in (tmp_path / "run").glob("step-*")) == [1, 4, 8, 12]
    plain_in_order(
        task, loss=lambda model, batch, step: losses.append(task.step(model, batch)["loss"].mean()) or losses[-1]
    )
    assert_close(log[2]["train/loss"], (losses[4] + losses[5]).item() / 2)


def test_init_from_takes_a_plain_state_dict_and_on_request_lists_what_does_not_fit(rows, tmp_path):
    task = rows()
    stored = {name: value + 1 for name, value in task.network().state_dict().items()}
    torch.save(stored, tmp_path / "whole.pt")
    task.run(init_from=tmp_path / "whole.pt", lr=0, out="whole").succeeded()
    assert_close(checkpoint(tmp_path / "whole")["model"], stored)
    torch.save(stored | {"2.weight": torch.ones(5, 6), "extra": torch.ones(1)}, tmp_path / "part.pt")
    assert "--init-partial" in task.run(init_from=tmp_path / "part.pt").failed()
    output = task.run(init_from=tmp_path / "part.pt", init_partial=True, lr=0).succeeded()
    assert "Left as built: 2.weight. Not in the model: extra." in output
    assert_close(checkpoint(tmp_path / "run")["model"], stored | {"2.weight": task.network()[2].weight.data})


def test_a_run_can_save_only_what_changes_and_notices_other_frozen_weights(trained, start, tmp_path):
    task = trained(
        """
    def build_model(options, spec):
        model = nn.Sequential(seeded(nn.Linear(4, 4)).requires_grad_(False), network())
        model[0].weight += float(os.environ.get("OTHER", 0))
        return model
    def before_step(model, context): model[0].bias.data *= 0.9  # frozen, but it moves
""",
        save_trained_only=True,
    )
    expected = plain_in_order(task, before=task.own_before_step).state_dict()
    del expected["0.weight"]
    assert_close(task.weights, expected)
    words = [tmp_path / "run" / "last.pt", "--score"]
    assert_close(
        json.loads(start(1, task.path, None, "predict.py", words).succeeded().splitlines()[-1])["val/loss"],
        task.log[-1]["val/loss"],
    )
    assert (
        "gives other values for 0.weight"
        in start(1, task.path, None, "predict.py", words, env={"OTHER": 0.01}).failed()
    )


@pytest.mark.parametrize(
    "source, message",
    [
        ("def step(model, batch): return {'loss': model(batch[0]).mean()}", '{"loss": mean, "count": n}'),
        ("def step(model, batch): return {'loss': model(batch[0]).mean(), 'count': batch[1]}", "must be one number"),
        ("def step(model, batch, ctx): pass", "may add a last parameter named context"),
        ("def after_step(model, outputs): pass", "It must be after_step(model, outputs, context)."),
        ("def before_step(model): pass", "It must be before_step(model, context)."),
        (
            "def step(model, batch): return {'_out': model(batch[0])} if model.training else rows.step(model, batch)",
            "unless the task has batch_loss",
        ),
        ("def step(model, batch): return rows.step(model, batch) | {'names': ['a']}", "a name that starts with _"),
        ("def batch_loss(outputs): return outputs['loss']", "batch_loss must return a scalar"),
        (
            "MODEL = network()\ndef build_model(options, spec): return MODEL\n"
            "def batch_loss(outputs): return outputs['loss'].mean() * MODEL[2].bias[0]",
            "Return it from step",
        ),
        (
            "def step(model, batch): return rows.step(model, batch) | {'_out': model(batch[0])}\n"
            "def batch_loss(outputs): return outputs['_out'].var()",
            'Add outputs["loss"].mean()',
        ),
        ("def build_scheduler(optimizer, config): return lambda step: 1", "must return a torch scheduler"),
        ("def build_optimizer(model, config): return [torch.optim.SGD(model.parameters())] * 2", "two optimizers"),
        ("def sample_sizes(data, split): return [1]", "sample_sizes must return 26 finite sizes"),
    ],
)
def test_a_misuse_gets_a_short_error_with_the_cure_before_anything_is_written(rows, tmp_path, source, message):
    output = rows(source).run(1).failed()
    assert message in output and "Traceback" not in output and len(output.partition("error:")[2].splitlines()) == 1, (
        output
    )
    assert {path.name for path in (tmp_path / "run").glob("*")} <= {".lock"}


def test_a_misspelt_function_is_pointed_out_and_a_helper_is_not(rows):
    task = rows(
        "def before_steps(model, context): pass\ndef metric(): pass\nprint(metric)\ndef build_schedular(a, b): pass"
    )
    notes = [line for line in task.run(1).succeeded().splitlines() if "Did you mean" in line]
    assert [note.split()[-1] for note in notes] == ["before_step?", "build_scheduler?"]


def test_runs_are_listed_by_the_settings_that_differ_with_the_spread_over_seeds(rows, start, tmp_path):
    task, best = rows("def build_model(options, spec): return nn.Linear(4, 1)"), {}
    for lr, seed in [(0.1, 0), (0.1, 1), (0.1, 2), (0.01, 0)]:
        task.run(1, out=f"runs/{lr}-{seed}", lr=lr, seed=seed).succeeded()
        best.setdefault(lr, []).append(min(row["val/loss"] for row in log_rows(tmp_path / f"runs/{lr}-{seed}")))
    head, *lines = start(1, None, None, "compare.py", device=None).succeeded().splitlines()
    assert head.split() == ["lr", "runs", "val/loss"]
    scores = torch.tensor(best[0.1])
    assert sorted(line.split() for line in lines) == [
        ["0.01", "1", f"{best[0.01][0]:.4g}"],
        ["0.1", "3", f"{scores.mean():.4g}", "±", f"{scores.std():.2g}"],
    ]
