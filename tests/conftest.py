import compileall
import signal
import textwrap
from pathlib import Path

import pytest
from cookiecutter.main import cookiecutter
from hypothesis import settings
from oracle import IN_ORDER, module_of
from processes import ROOT, TASKS, Job, flags, rank_envs

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def generate(folder, template=ROOT, **answers):
    scratch = {"replay_dir": str(folder / ".replay"), "cookiecutters_dir": str(folder / ".clones")}
    arguments = {"no_input": True, "extra_context": answers, "output_dir": folder, "default_config": scratch}
    return Path(cookiecutter(str(template), **arguments))


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A default project, less its task and settings, so that tests see train.py's own defaults."""
    folder = generate(tmp_path_factory.mktemp("project"))
    (folder / "task.py").unlink()
    (folder / "config.yaml").unlink()
    compileall.compile_dir(folder, quiet=1)  # once, also where Python is told to write no bytecode
    return folder


@pytest.fixture
def start(project, tmp_path):
    """Start the generated train.py on some ranks. `task` names a file in tests/tasks, `out` a folder in tmp_path."""
    jobs = []

    def start(ranks=1, task="toy", out="run", script="train.py", args=(), env=None, envs=None, **settings):
        task = TASKS / f"{task}.py" if isinstance(task, str) else task
        named = {"task": task, "out_dir": out and tmp_path / out, "device": "cpu", **settings}
        words = [*args, *flags(**{name: value for name, value in named.items() if value is not None})]
        jobs.append(Job(project / script, words, envs or rank_envs(ranks, **(env or {})), tmp_path))
        return jobs[-1]

    yield start
    for job in jobs:
        for rank, process in enumerate(job.processes):
            if process.is_alive():
                job.signal(signal.SIGKILL, rank)


@pytest.fixture
def variant(tmp_path):
    """Write a task that is one of tests/tasks with some of its functions replaced."""

    def variant(source, base="toy", name="variant"):
        path = tmp_path / f"{name}.py"
        header = f"import os, sys, time\nsys.path.append({str(TASKS)!r})\nimport {base}\nfrom {base} import *\n"
        path.write_text(header + "RANK = int(os.environ.get('RANK', 0))\n" + textwrap.dedent(source))
        return path

    return variant


@pytest.fixture(scope="session")
def public_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture
def rows(variant, start):
    """Write a variant of tests/tasks/rows.py. It gives that file's names, and `run` to start it in the plain order."""

    def rows(source="", name="variant"):
        path = variant(source, base="rows", name=name)
        task = module_of(path)
        task.path, task.run = path, lambda ranks=2, **settings: start(ranks, path, **IN_ORDER | settings)
        return task

    return rows
