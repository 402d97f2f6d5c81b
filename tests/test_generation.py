"""The generator: every combination of answers gives a project that passes its own checks."""

import runpy
import shutil
import sys

import pytest
from conftest import generate
from cookiecutter.exceptions import CookiecutterException
from cookiecutter.main import cookiecutter
from processes import ROOT, TASKS, TORCHRUN, checkpoint, command

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
PYTHON = f"PYTHON={sys.executable}"
HOOK = runpy.run_path(str(ROOT / "hooks" / "post_gen_project.py"))


def commit(folder):
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "state"]):
        command(*GIT, *words, cwd=folder)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


@pytest.fixture
def repository(tmp_path):
    """The working tree's template, committed in a repository of its own."""
    folder = tmp_path / "template"
    for name in ("hooks", "{{cookiecutter.project_slug}}"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("cookiecutter.json", ".gitattributes", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    commit(folder)
    return folder


@pytest.fixture(scope="session")
def mypy_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("mypy")


@pytest.mark.parametrize(
    "task, layout, source",
    [
        ("hetero_graph", "single_file", "git"),
        ("hetero_graph", "package", "zip"),
        ("hetero_node", "single_file", "zip"),
        ("hetero_node", "package", "git"),
        ("tensor", "single_file", "git"),
        ("tensor", "package", "zip"),
    ],
)
def test_a_generated_project_passes_smoke_lint_and_its_tests(repository, mypy_cache, tmp_path, task, layout, source):
    command(*GIT, "archive", "--prefix=template/", "-o", tmp_path / "template.zip", "HEAD", cwd=repository)
    address = f"git+file://{repository}" if source == "git" else tmp_path / "template.zip"
    project = generate(tmp_path / "out", address, task=task, layout=layout)
    before, scratch = contents(project), tmp_path / "scratch"
    assert before == contents(generate(tmp_path / "again", task=task, layout=layout))
    assert ("engine/launch/world.py" in before) == (layout == "package") and not (project / "tasks").exists()
    assert (b"torch-geometric" in before["requirements.txt"]) == (task != "tensor")
    assert not [name for name, text in before.items() if b"\r" in text or b"cookiecutter." in text]

    scratch.mkdir()
    output = command("make", "smoke", PYTHON, cwd=project, env={"TMPDIR": scratch}).stdout
    assert sum(line.startswith("ok ") for line in output.splitlines()) >= 11 and "smoke: PASSED" in output
    assert contents(project) == before and not any(scratch.iterdir())
    command(
        "make", "lint", *["test"] * (layout == "single_file"), PYTHON, cwd=project, env={"MYPY_CACHE_DIR": mypy_cache}
    )


def test_caches_in_a_checkout_do_not_reach_the_project(repository, tmp_path):
    clean = contents(generate(tmp_path / "clean", repository))
    for cache in (
        ".ruff_cache/1",
        ".mypy_cache",
        ".pytest_cache",
        "__pycache__",
        "engine/__pycache__",
        "engine/run/__pycache__",
        "checks/__pycache__",
    ):
        (folder := repository / "{{cookiecutter.project_slug}}" / cache).mkdir(parents=True, exist_ok=True)
        (folder / "entry").write_bytes(b"It looks like text, but is neither UTF-8 nor Jinja: \x8e {% ")
    assert contents(generate(tmp_path / "used", repository)) == clean


@pytest.mark.parametrize(
    "answers, message",
    [
        ({"project_slug": "../up"}, "project_slug '../up'"),
        ({"project_slug": "my project"}, "project_slug 'my project'"),
        ({"project_name": "a\nb"}, "one line"),
    ],
)
def test_a_bad_name_is_refused(tmp_path, capfd, answers, message):
    with pytest.raises(CookiecutterException) as refusal:
        generate(tmp_path / "out", **answers)
    assert message in capfd.readouterr().err, refusal.value
    assert not list(tmp_path.rglob("*.py"))


def test_quotes_in_a_name_stay_text_and_the_project_installs(tmp_path):
    name = 'Zoë\'s """best""" \\n $(shell touch x) `id` 🙂\\'
    project = generate(tmp_path, project_name=name, project_slug="quoted", task="tensor", layout="package")
    assert (project / "README.md").read_text().startswith(f"# {name}\n")
    command(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", ".", cwd=project)
    assert f"Summary: {name}\n" in next((tmp_path / "site").glob("*/METADATA")).read_text()
    assert {"train.py", "task.py", "tables.py", "engine/launch/world.py"} <= set(contents(tmp_path / "site"))
    words = [sys.executable, "-m", "train", "--max-steps", "1", "--device", "cpu"]
    assert "batch_size 128" in command(*words, cwd=tmp_path, env={"PYTHONPATH": tmp_path / "site"}).stdout
    assert "make smoke" in command("make", cwd=project).stdout and not (project / "x").exists()


def test_generating_over_a_project_keeps_the_users_files(tmp_path):
    project = generate(tmp_path)
    mine = {
        "task.py": "mine",
        "config.yaml": "mine",
        "tasks/other.py": "mine",
        "engine/extra.py": "mine",
        "tests/t.py": "mine",
    }
    for name, text in mine.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    before = contents(project)
    for skip in (False, True):
        scratch = {"replay_dir": str(tmp_path / ".replay")}
        cookiecutter(
            str(ROOT),
            no_input=True,
            output_dir=tmp_path,
            overwrite_if_exists=True,
            skip_if_file_exists=skip,
            default_config=scratch,
        )
        assert contents(project) == before


def test_folding_keeps_comments_puts_the_recipe_first_and_refuses_a_clash(project):
    text = (project / "train.py").read_text()
    for source in (ROOT / "{{cookiecutter.project_slug}}" / "engine").glob("*/*.py"):
        body = source.read_text().split("\n\n\n", 1)[1]
        assert body in text
    recipe = text[: text.index("# The recipe ends here.")]
    assert recipe.count("\n") <= 350
    story = [
        "LOCAL_RANK",
        "ExactSampler(",
        "warm_up(",
        "DistributedDataParallel(",
        "build_optimizers(",
        "build_schedulers(",
    ]
    story += ["GradScaler(", "state = {", ".set_epoch(", "no_sync", "backward", "clip_grad_norm_(", "optimizer.step()"]
    places = [recipe.index(words) for words in [*story, "run.evaluate(", "run.log(", "run.save("]]
    assert places == sorted(places)
    script = '"""S."""\nfrom engine.a import x\ndef main(): x()\nif __name__ == "__main__":\n    main()'
    with pytest.raises(SystemExit, match="both a.py and b.py define 'x'"):
        HOOK["fold"](script, {"a.py": '"""A."""\ndef x(): pass', "b.py": '"""B."""\nx = 1'})


def test_train_py_alone_trains_under_python_and_torchrun_without_importing_pyg(project, tmp_path):
    shutil.copy(project / "train.py", tmp_path)
    (tmp_path / "torch_geometric.py").write_text("raise SystemExit('PyG was imported')")
    output = command(sys.executable, "train.py", "--out-dir", "one", "--lr", "0.02", cwd=tmp_path).stdout
    assert "--task FILE" in output and float(output.split("test/accuracy ")[1].split()[0]) > 0.9
    command(
        *TORCHRUN,
        "--nproc-per-node=2",
        "train.py",
        "--out-dir",
        "two",
        "--task",
        TASKS / "toy.py",
        "--device",
        "cpu",
        cwd=tmp_path,
    )
    assert "rare.weight" in checkpoint(tmp_path / "two")["model"]


def test_an_old_torch_is_told_so(start, project, tmp_path):
    (tmp_path / "old.py").write_text(f"""
import runpy, torch
torch.__version__ = torch.torch_version.TorchVersion("2.5.1+cu121")
runpy.run_path({str(project / "train.py")!r}, run_name="__main__")
""")
    assert "torch 2.6 or newer" in start(script=tmp_path / "old.py").failed()


def test_cruft_brings_an_engine_fix_into_a_project_with_an_edited_task(repository, tmp_path):
    cruft, env = [sys.executable, "-m", "cruft"], {"HOME": tmp_path}
    command(*cruft, "create", repository, "--no-input", cwd=tmp_path, env=env)
    project = tmp_path / "my_ddp_project"
    edited = (project / "task.py").read_text().replace("hidden: int = 64", "hidden: int = 65")
    (project / "task.py").write_text(edited)
    commit(project)
    engine = repository / "{{cookiecutter.project_slug}}" / "engine" / "batches" / "loaders.py"
    engine.write_text(engine.read_text().replace("= 2048", "= 4096"))
    commit(repository)
    command(*cruft, "update", "-y", cwd=project, env=env)
    assert "WARM_UP_SAMPLES = 4096" in (project / "train.py").read_text()
    assert "= 65" in edited == (project / "task.py").read_text() and not list(project.rglob("*.rej"))
