"""The generator: every combination of answers gives a project that passes its own checks."""

import json
import shutil
import sys

import pytest
from conftest import generate
from cookiecutter.exceptions import CookiecutterException
from cookiecutter.main import cookiecutter
from processes import ROOT, TASKS, TORCHRUN, Job, checkpoint, command

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
PYTHON = f"PYTHON={sys.executable}"
RELEASES = ("e2cff4b", "8a24d1c")  # commits that had a `layout` answer
TO_RUN_OR_EDIT = {"task.py", "train.py", "predict.py", "compare.py", "doctor.py", "smoke.py"}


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
    """Mypy takes a minute to read torch, so all answers share a cache. It starts as that of `make lint`, if any."""
    folder = tmp_path_factory.mktemp("mypy")
    if (ROOT / ".mypy_cache").is_dir():
        shutil.copytree(ROOT / ".mypy_cache", folder, dirs_exist_ok=True)
    return folder


@pytest.mark.xdist_group("mypy")  # in one worker, since each has its own cache
@pytest.mark.parametrize(
    "task, source", [("hetero_graph", "git"), ("hetero_node", "zip"), ("tensor", "git"), ("blank", "zip")]
)
def test_a_generated_project_passes_lint_and_its_tests(repository, mypy_cache, tmp_path, task, source):
    command(*GIT, "archive", "--prefix=template/", "-o", tmp_path / "template.zip", "HEAD", cwd=repository)
    address = f"git+file://{repository}" if source == "git" else tmp_path / "template.zip"
    project = generate(tmp_path / "out", address, task=task)
    before = contents(project)
    assert before == contents(generate(tmp_path / "again", task=task))
    assert before["train.py"] == (ROOT / "{{cookiecutter.project_slug}}" / "train.py").read_bytes()
    assert {path.name for path in project.glob("*.py")} == TO_RUN_OR_EDIT and not (project / "tasks").exists()
    assert (project / "example").exists() == (task != "blank")
    assert (b"torch-geometric" in before["requirements.txt"]) == task.startswith("hetero")
    assert (b"pandas" in before["requirements.txt"]) == (task == "tensor")
    assert not [name for name, text in before.items() if b"\r" in text or b"cookiecutter." in text]
    command("make", "lint", "test", PYTHON, cwd=project, env={"MYPY_CACHE_DIR": mypy_cache})


def check_make_smoke(tmp_path, task):
    project = generate(tmp_path / "out", task=task)
    before, scratch = contents(project), tmp_path / "scratch"
    scratch.mkdir()
    output = command("make", "smoke", PYTHON, cwd=project, env={"TMPDIR": scratch}).stdout
    assert sum(line.startswith("ok ") for line in output.splitlines()) >= 11 and "smoke: PASSED" in output
    assert contents(project) == before and not any(scratch.iterdir())


def test_the_default_project_passes_smoke_and_is_left_as_it_was(tmp_path):
    """`make soak` does this for the other answers."""
    check_make_smoke(tmp_path, "hetero_graph")


def test_caches_in_a_checkout_do_not_reach_the_project(repository, tmp_path):
    clean = contents(generate(tmp_path / "clean", repository))
    for cache in (
        ".ruff_cache/1",
        ".mypy_cache",
        ".pytest_cache",
        "__pycache__",
        "ddp_extras/__pycache__",
        "ddp_smoke/__pycache__",
        "tasks/example/__pycache__",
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
    project = generate(tmp_path, project_name=name, project_slug="quoted", task="tensor")
    assert (project / "README.md").read_text().startswith(f"# {name}\n")
    command(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", ".", cwd=project)
    assert f"Summary: {name}\n" in next((tmp_path / "site").glob("*/METADATA")).read_text()
    assert {"train.py", "task.py", "example/tables.py", "ddp_extras/splits.py"} <= set(contents(tmp_path / "site"))
    words = [sys.executable, "-m", "train", "--max-steps", "1", "--device", "cpu"]
    assert "batch_size 128" in command(*words, cwd=tmp_path, env={"PYTHONPATH": tmp_path / "site"}).stdout
    assert "make smoke" in command("make", cwd=project).stdout and not (project / "x").exists()


def test_generating_over_a_project_keeps_the_users_files(tmp_path):
    project = generate(tmp_path)
    mine = {
        "task.py": "mine",
        "config.yaml": "mine",
        "tasks/other.py": "mine",
        "example/targets.py": "mine",
        "ddp_extras/mine.py": "mine",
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


def test_train_py_alone_trains_under_python_and_torchrun_without_importing_pyg(project, tmp_path):
    shutil.copy(project / "train.py", tmp_path)
    (tmp_path / "torch_geometric.py").write_text("raise SystemExit('PyG was imported')")
    output = command(sys.executable, "train.py", "--out-dir", "one", "--lr", "0.02", cwd=tmp_path).stdout
    assert float(output.split("test/accuracy ")[1].split()[0]) > 0.9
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


def test_an_old_torch_trains_without_the_extras_and_is_told_what_needs_them(start, project, tmp_path):
    (tmp_path / "old.py").write_text(f"""
import runpy, torch
torch.__version__ = torch.torch_version.TorchVersion("2.5.1+cu121")
runpy.run_path({str(project / "train.py")!r}, run_name="__main__")
""")
    assert "Done" in start(script=tmp_path / "old.py", epochs=1).succeeded()
    assert "torch 2.6 or newer" in start(script=tmp_path / "old.py", out="other", ema_decay=0.9).failed()


def test_cruft_brings_a_fix_into_a_project_with_an_edited_task(repository, tmp_path):
    cruft, env = [sys.executable, "-m", "cruft"], {"HOME": tmp_path}
    command(*cruft, "create", repository, "--no-input", cwd=tmp_path, env=env)
    project = tmp_path / "my_ddp_project"
    edited = (project / "task.py").read_text().replace("hidden: int = 64", "hidden: int = 65")
    (project / "task.py").write_text(edited)
    commit(project)
    trainer = repository / "{{cookiecutter.project_slug}}" / "train.py"
    trainer.write_text(trainer.read_text().replace("timeout: float = 300.0", "timeout: float = 301.0"))
    commit(repository)
    command(*cruft, "update", "-y", cwd=project, env=env)
    assert "timeout: float = 301.0" in (project / "train.py").read_text()
    assert "= 65" in edited == (project / "task.py").read_text() and not list(project.rglob("*.rej"))


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("layout, task", [("single_file", "hetero_graph"), ("package", "tensor")])
def test_cruft_updates_a_project_of_either_older_layout_and_keeps_its_edits(
    repository, tmp_path, release, layout, task
):
    if command("git", "cat-file", "-e", release, cwd=ROOT, check=False).returncode:
        pytest.skip("this checkout has no history")
    history, cruft, env = tmp_path / "history", [sys.executable, "-m", "cruft"], {"HOME": tmp_path}
    command("git", "archive", "-o", tmp_path / "old.tar", release, "hooks", "cookiecutter.json", "{{*", cwd=ROOT)
    shutil.unpack_archive(tmp_path / "old.tar", history)
    commit(history)
    answers = json.dumps({"layout": layout, "task": task})
    command(*cruft, "create", history, "--no-input", "--extra-context", answers, cwd=tmp_path, env=env)
    project, fresh = tmp_path / "my_ddp_project", generate(tmp_path / "fresh", repository, task=task)
    assert (project / "engine").exists() == (layout == "package")
    for folder in (project, fresh):
        (folder / "config.yaml").write_text((folder / "config.yaml").read_text() + "hidden: 9\n")
        if release == RELEASES[-1]:  # the first release's task.py has since changed around this line
            (folder / "task.py").write_text((folder / "task.py").read_text().replace("float = 0.1", "float = 0.2"))
    commit(project)

    command("git", "rm", "-qr", ".", cwd=history)
    shutil.copytree(repository, history, ignore=shutil.ignore_patterns(".git"), dirs_exist_ok=True)
    commit(history)
    command(*cruft, "update", "-y", cwd=project, env=env)
    updated = {name: text for name, text in contents(project).items() if not name.startswith((".git/", ".cruft"))}
    assert updated == contents(fresh)
    Job(project / "train.py", ["--max-steps", "1", "--out-dir", "run"], [{}], project).succeeded()
    assert checkpoint(project / "run")["settings"]["hidden"] == 9
