"""Each edit in docs/editing.md passes smoke, resumes, and computes what a plain loop does."""

import re
import runpy
import shutil
import sys

import pytest
import torch
import toy
from oracle import IN_ORDER, SGD, plain_in_order, plain_loss, plain_sgd, recorded_batches
from processes import ROOT, Job, assert_close, assert_same_run, checkpoint, command, flags, log_rows, rank_envs
from torch.utils.data import default_collate

SECTIONS = re.findall(r"^## (.*?)\n.*?^```diff\n(.*?)^```", (ROOT / "docs" / "editing.md").read_text(), re.S | re.M)
DIFFS = dict(SECTIONS)
GAN = ROOT / "docs" / "recipes" / "gan.py"
UNOBSERVED_SMOKE = ROOT / "tests" / "chosen_checks.py"
BASE = {**SGD, "batch_size": 12, "epochs": 2}
ENV = {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
TASK = """
    draw = torch.randn_like
    def noted_draw(like):
        noise = draw(like)
        if "NOISE" in os.environ:
            DRAWN.append(noise)
            torch.save(DRAWN, os.environ["NOISE"])
        return noise
    DRAWN, torch.randn_like = [], noted_draw
    def slow_score(model):
        time.sleep(float(os.environ.get("SLOW", 0)))
        return model.head.bias.sum().item()
"""
GAN_TASK = f"""
    import runpy
    globals().update({{name: value for name, value in runpy.run_path({str(GAN)!r}).items() if name[0] != "_"}})
    Gan.fake = lambda self, real: self.generator((7 * real).sin())  # so that a plain loop can draw the same
    def build_optimizer(model, config):
        return [torch.optim.SGD(part.parameters(), config.lr, 0.9) for part in (model.generator, model.critic)]
"""


def apply(diff, path):
    text = path.read_text()
    for hunk in diff.split("@@\n"):
        before, after = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert text.count("\n" + before) == 1, before
        text = text.replace("\n" + before, "\n" + after)
    path.write_text(text)


@pytest.fixture
def edited(project, tmp_path):
    def edited(diff):
        folder = shutil.copytree(project, tmp_path / "edited")
        apply(diff, folder / "train.py")

        def start(ranks, task, out, script="train.py", env=None, **settings):
            words = flags(task=task, **({"out_dir": tmp_path / out} if out else {}), **settings)
            return Job(folder / script, words, rank_envs(ranks, PROJECT=folder, **ENV, **env or {}), tmp_path)

        return start

    return edited


def plain_edited_loop(name, batches, noise):
    data, model = toy.load_data(toy.Options())["train"], toy.Model(toy.Options())
    optimizer, usual, skipped = plain_sgd(model), 0, 0
    for ids in batches:
        batch = default_collate([data[index] for index in ids])
        optimizer.zero_grad()
        plain_loss(model, batch).backward()
        used = [parameter for parameter in model.parameters() if parameter.grad is not None]
        norm = torch.cat([parameter.grad.flatten() for parameter in used]).norm()
        if name == "Add a setting":
            torch.nn.utils.clip_grad_value_(used, 0.05)
        for parameter in used if name == "Add gradient noise" else []:
            parameter.grad += 0.001 * noise.pop(0)
        if name == "SAM":
            uphill = toy.Model(toy.Options())
            uphill.load_state_dict(
                {k: p + (0 if p.grad is None else 0.05 * p.grad / norm) for k, p in model.named_parameters()}
            )
            plain_loss(uphill, batch).backward()
            for parameter, other in zip(model.parameters(), uphill.parameters(), strict=True):
                parameter.grad = other.grad
        is_spike, usual = norm > (usual or norm), 0.9 * (usual or norm) + 0.1 * norm
        if name == "Save state of your own" and is_spike:
            skipped += 1
            continue
        optimizer.step()
    assert skipped or name != "Save state of your own"
    return model.state_dict()


def plain_gan_loop(first_weights):
    recipe = runpy.run_path(str(GAN))
    model, real = recipe["Gan"](), recipe["load_data"](None)["train"].tensors[0]
    model.load_state_dict(first_weights)
    generator, critic = (torch.optim.SGD(part.parameters(), 0.1, 0.9) for part in (model.generator, model.critic))
    bce, ones = torch.nn.functional.binary_cross_entropy_with_logits, torch.ones(len(real), 1)
    for _ in range(8):
        fake = model.generator((7 * real).sin())
        critic.zero_grad()
        (bce(model.critic(real), ones) + bce(model.critic(fake.detach()), 0 * ones)).backward()
        critic.step()
        generator.zero_grad()
        bce(model.critic(fake), ones).backward()
        generator.step()
    return model.state_dict()


def test_there_are_seven_edits_and_each_is_short():
    changed = {name: len(re.findall(r"^[+-]", diff, re.M)) for name, diff in DIFFS.items()}
    assert len(changed) == 7 and max(changed.values()) <= 20, changed


@pytest.mark.quick
def test_each_edit_still_applies(project, tmp_path):
    for diff in [*DIFFS.values(), NO_SET_EPOCH, BACKWARD, NAME_TWICE]:
        apply(diff, shutil.copy(project / "train.py", tmp_path / "train.py"))


@pytest.mark.parametrize("name", DIFFS)
def test_an_edit_matches_a_plain_loop_on_one_and_three_ranks_and_resumes(edited, start, variant, tmp_path, name):
    diff = DIFFS[name].replace("1.5 * usual", "usual")  # so that this small run has spikes
    run, task = edited(diff), variant(GAN_TASK if name == "A GAN" else TASK)
    settings = BASE | {"clip_value": 0.05} if name == "Add a setting" else BASE
    if name == "A GAN":
        settings = BASE | {"batch_size": 500, "micro_batch_size": 110, "epochs": 8}
    run(1, task, "one", env={"NOISE": tmp_path / "noise.pt"}, **settings).succeeded()
    if name == "A GAN":
        run(1, task, "first", **settings | {"lr": 0}).succeeded()
        expected = plain_gan_loop(checkpoint(tmp_path / "first")["model"])
    else:
        noise = torch.load(tmp_path / "noise.pt") if name == "Add gradient noise" else []
        assert len({draw.flatten()[0].item() for draw in noise}) == len(noise)
        expected = plain_edited_loop(name, recorded_batches(start, tmp_path, **BASE), noise)
    assert_close(checkpoint(tmp_path / "one")["model"], expected)
    assert "Stopped and saved" in run(3, task, "three", max_hours=1e-9, **settings).failed()
    run(3, task, "three", **settings).succeeded()
    assert_close(checkpoint(tmp_path / "three")["model"], expected)
    assert_same_run(tmp_path / "three", tmp_path / "one")
    if "tracker" in name:
        [points] = (tmp_path / "three" / "mlflow").rglob("val/loss")
        logged = [float(line.split()[1]) for line in points.read_text().splitlines()]
        assert logged == [row["val/loss"] for row in log_rows(tmp_path / "three")[:-1]]


@pytest.mark.parametrize("name", DIFFS)
def test_an_edit_passes_smokes_checks(edited, variant, name):
    check_edit_passes_smoke(edited, variant, name, UNOBSERVED_SMOKE)


def check_edit_passes_smoke(edited, variant, name, script):
    task = GAN if name == "A GAN" else variant(TASK)
    output = edited(DIFFS[name])(1, task, None, script).wait(120).succeeded()
    assert "smoke: PASSED" in output and "ok    the optimizer gets the gradient" in output


def test_a_slow_evaluation_outlasts_the_time_out(edited, variant, tmp_path):
    """It outlasts the process group's own time-out too."""
    run = edited(DIFFS["A slow evaluation of your own"])
    run(2, variant(TASK), "run", env={"SLOW": 13}, timeout=1, **BASE | {"epochs": 1}).succeeded()
    assert_close(
        log_rows(tmp_path / "run")[0]["own/score"], checkpoint(tmp_path / "run")["model"]["head.bias"].sum().item()
    )


def test_an_edit_can_save_and_use_a_collective_on_any_number_of_ranks(edited, variant, tmp_path):
    diff = """\
+            torch.distributed.barrier()
+            run.save("last.pt")
             model.zero_grad()
"""
    run, task = edited(diff), variant("")
    run(1, task, "one", **BASE).succeeded()
    run(3, task, "run", env={"FAULT": "0 train 8 SIGKILL"}, **BASE).failed()
    assert "from step 7" in run(2, task, "run", **BASE).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "one")


def test_break_len_and_no_search_for_unused_parameters_are_as_in_torch(edited, rows, tmp_path):
    diff = """\
+            assert len(loader) == len(loader.sampler) == len(list(loader.sampler)) == 4
+            if progress.step_in_epoch == 2:
+                break
             model.zero_grad()
"""
    run, task, path = edited(diff), rows(), tmp_path / "edited" / "train.py"
    assert path.read_text().count("find_unused_parameters=True") == 1
    path.write_text(path.read_text().replace("find_unused_parameters=True", "find_unused_parameters=False"))
    run(2, task.path, "run", micro_batch_size=3, **IN_ORDER).succeeded()
    assert [row["step"] for row in log_rows(tmp_path / "run")] == [2, 4, 6]
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task, skip=(16, 24)).state_dict())


def test_the_loop_steps_through_the_scaler_and_learns_in_fp16_what_a_plain_loop_does(project, rows, tmp_path):
    assert " scaler.step(optimizer)\n" in (project / "train.py").read_text()
    task = rows("def step(model, batch): return {'loss': rows.step(model, batch)['loss'] / 8}")  # so none overflows
    task.run(precision="fp16", lr=0.8).succeeded()
    first, expected = task.network(), plain_in_order(rows(name="plain"))
    assert (expected[0].weight - first[0].weight).abs().max() > 0.1
    torch.testing.assert_close(checkpoint(tmp_path / "run")["model"], expected.state_dict(), rtol=0, atol=3e-3)


NO_SET_EPOCH = "-        loader.sampler.set_epoch(progress.epoch)  # or every epoch has the same order\n"
BACKWARD = "             scaler.scale(loss_sum * (ranks / expected_items)).backward()\n"
NAME_TWICE = "+def copy_to() -> None: ...\n # ---- The loop. It runs on every rank.\n"


@pytest.mark.parametrize(
    "diff, message",
    [
        (NO_SET_EPOCH, "Every epoch has the same order"),
        ("+            loss_sum = loss_sum / 2\n" + BACKWARD, "gets 0.5 times the gradient"),
        (
            "+            loss_sum = loss_sum * micro.global_size / 2 / micro.size\n" + BACKWARD,
            "the gradient of the batch's mean loss",
        ),
        (
            "-                    scaler.step(optimizer)\n+                    pass\n",
            "steps on one batch left the loss",
        ),
        (NAME_TWICE, "defines copy_to twice"),
    ],
    ids=["no set_epoch", "half the gradient", "a mean of means", "no step", "a name used twice"],
)
def test_smoke_fails_a_harmful_edit_and_names_it(edited, variant, diff, message):
    script = "smoke.py" if diff == NO_SET_EPOCH else UNOBSERVED_SMOKE
    output = edited(diff)(1, variant(""), None, script).wait(120).failed()
    assert message in output and output.count("FAIL  ") == 1, output


def test_without_set_epoch_training_ends_and_repeats_one_order(edited, variant, tmp_path):
    run = edited(NO_SET_EPOCH)
    run(1, variant(""), "run", env={"RECORD": tmp_path}, **BASE).succeeded()
    steps = (tmp_path / "seen-0.txt").read_text().splitlines()
    assert len(steps) == 10 and steps[:5] == steps[5:]


def test_lint_finds_a_function_that_a_later_one_would_replace(edited, tmp_path):
    edited(NAME_TWICE)
    output = command(sys.executable, "-m", "ruff", "check", "train.py", cwd=tmp_path / "edited", check=False).stdout
    assert "F811" in output and "copy_to" in output
