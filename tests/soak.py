"""Long checks, outside the quick tier: `make soak`."""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
from oracle import SGD
from processes import TASKS, assert_same_run, checkpoint, flags, log_rows, rank_envs, wait_until
from test_corpus import SCRIPTS, check_script, name_of
from test_editing import DIFFS, check_edit_passes_smoke, edited  # noqa: F401
from test_generation import check_make_smoke
from test_recipes import RECIPES, check_smoke, tiny_language_model  # noqa: F401 (a fixture)
from test_same_bits import TASKS as NOISY_TASKS, check_adamw, check_example
from test_smoke import CASES, smoke  # noqa: F401 (a fixture)
from test_traits import check_mix

SETTINGS = {**SGD, "schedule": "cosine", "batch_size": 12, "micro_batch_size": 4, "epochs": 3, "dropout": 0.3}
SETTINGS |= {"augment": True, "checkpoint_every": 2}
SLOWED = """
    def slowly(doing, function):
        '''Stretch each activity, and note it, so that random moments fall in all of them.'''
        def slow(*arguments):
            if RANK == 0:
                with open("doing", "a") as file:
                    print(doing(*arguments), file=file)
            time.sleep(0.008)
            return function(*arguments)
        return slow
    step = slowly(lambda model, batch: "training" if model.training else "evaluating", toy.step)
    os.fsync = slowly(lambda descriptor: "saving", os.fsync)
"""


def test_a_run_killed_at_100_random_moments_loses_nothing(start, variant, tmp_path):
    task, doing, chance, moments = variant(SLOWED), tmp_path / "doing", random.Random(0), Counter()
    start(1, task, "unbroken", **SETTINGS).succeeded()
    number = 0
    while moments.total() < 100:
        number += 1
        folder, saved = tmp_path / f"run{number}", 0
        for _ in range(2):
            doing.write_text("")
            job = start(chance.choice([1, 2, 3]), task, folder.name, **SETTINGS)
            count, delay, whole = chance.randint(1, 30), chance.uniform(0, 0.01), chance.random() < 0.9
            wait_until(lambda: len(doing.read_text().split()) >= count or not job.processes[0].is_alive())  # noqa: B023
            time.sleep(delay)
            job.signal(signal.SIGKILL, None if whole else len(job.processes) - 1)
            if job.wait().codes[0] and "Done" not in job.output:
                moments[doing.read_text().split()[-1]] += 1
            if saved or (folder / "last.pt").exists():
                assert saved <= (saved := checkpoint(folder)["progress"]["step"])
            if (folder / "metrics.jsonl").exists():
                assert all(row["step"] <= saved for row in log_rows(folder))
        start(chance.choice([1, 2, 3]), task, folder.name, **SETTINGS).succeeded()
        assert_same_run(folder, tmp_path / "unbroken")
    print(f"\n{moments.total()} kills in {number} runs, each ending as the unbroken one: {dict(moments)}")
    assert set(moments) == {"training", "evaluating", "saving"}


def test_100_runs_in_a_row_exit_cleanly_and_leave_no_process(project, tmp_path):
    """Fresh interpreters, since the abort that plain gloo scripts show comes in Python's own shutdown."""
    for number in range(100):
        words = flags(task=TASKS / "toy.py", out_dir=tmp_path / str(number), epochs=1, workers=number % 2, device="cpu")
        with (tmp_path / "log").open("w") as log:
            ranks = [
                subprocess.Popen(
                    [sys.executable, project / "train.py", *words],
                    env=os.environ | {name: str(value) for name, value in env.items()},
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                for env in rank_envs(2)
            ]
        assert [rank.wait(120) for rank in ranks] == [0, 0], (tmp_path / "log").read_text()
        for rank in ranks:
            with pytest.raises(ProcessLookupError):
                os.killpg(rank.pid, 0)


@pytest.mark.filterwarnings("ignore:.*scheduler.step")
def test_300_random_mixes_of_traits_match_a_plain_loop_or_are_refused_by_name(start, tmp_path):
    trained = sum(check_mix(start, tmp_path, seed) for seed in range(1000, 1300))
    print(f"\n{trained} of 300 mixes trained and matched; the others were refused by name")
    assert trained > 200


@pytest.mark.parametrize("name", ["hetero_graph", "hetero_node", "tensor"])
def test_300_deterministic_steps_of_an_example_end_in_the_same_bits(start, variant, tmp_path, name):
    check_example(start, variant, tmp_path, name, ranks=(2, 3, 4), steps=300)


@pytest.mark.parametrize("name", NOISY_TASKS)
def test_300_steps_of_adamw_end_in_the_same_bits(start, rows, tmp_path, name):
    check_adamw(start, rows, tmp_path, name, ranks=(2, 3, 4), steps=300)


@pytest.mark.parametrize("name", [*RECIPES, "spawn_after"])
def test_smoke_raises_no_alarm_on_any_recipe(start, request, name):
    check_smoke(start, request, name)


@pytest.mark.parametrize("task", ["hetero_node", "tensor", "blank"])
def test_a_generated_project_passes_smoke_and_is_left_as_it_was(tmp_path, task):
    check_make_smoke(tmp_path, task)


@pytest.mark.parametrize("name", CASES)
def test_the_whole_smoke_command_gives_each_case_its_verdict(smoke, name):  # noqa: F811
    smoke(CASES[name], is_whole=True)


@pytest.mark.parametrize("name", DIFFS)
def test_an_edit_passes_the_whole_smoke_command(edited, variant, name):  # noqa: F811
    check_edit_passes_smoke(edited, variant, name, "smoke.py")


def test_two_smoke_runs_at_once_do_not_collide(start):
    jobs = [start(script="smoke.py", out=None) for _ in range(2)]
    assert all("smoke: PASSED" in job.wait(180).succeeded() for job in jobs)


@pytest.mark.parametrize("script", SCRIPTS, ids=name_of)
def test_the_observer_gives_each_script_of_the_corpus_its_findings(script, tmp_path):
    check_script(script, tmp_path)
