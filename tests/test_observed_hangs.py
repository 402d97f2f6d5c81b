"""The observer's findings on hangs, from events made by hand; its shortening; and how it ends a command."""

import itertools
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies
from test_corpus import examine

from ddp_smoke.observer import command, events, outcome
from ddp_smoke.observer.checks import hangs
from ddp_smoke.observer.inside import shortening

SCRIPT = """\
net = DDP(net, device_ids=[rank], find_unused_parameters=False)
for x, y in tqdm(data):
    net(x).backward()
for x, y in data:
    if step == 100:
        break
some = islice(data, 100)
for x, y in some:
    pass
if rank == 0:
    dist.barrier()
dist.barrier()
"""
WRAP, PLAIN, BACKWARD, WITH_BREAK, SLICED, GUARDED, BARRIER = 1, 2, 3, 4, 8, 11, 12
ENDED = {"kind": "ended"}


def call(name, at=BARRIER, group="world", agreed="", **fields):
    usual = {"kind": "collective", "members": [0, 1], "is_async": False, "is_in_main_thread": True, "shown": agreed}
    return usual | {"name": name, "at": at, "group": group, "agreed": agreed} | fields


def of_ddp(name="gradients", is_training=True, is_under_join=False):
    return call(name, BACKWARD, made_at=WRAP, is_training=is_training, is_under_join=is_under_join)


def epoch(length, batches, at=PLAIN, every=1, is_stream=False, is_exact=True, **fields):
    start = {"kind": "loop", "at": at, "length": None if is_stream else length, "short": None if is_stream else batches}
    end = {"kind": "loop_end", "at": at, "batches": batches, "length": length, "is_exact": is_exact}
    return [start, *[of_ddp(**fields)] * (batches // every), end]


@pytest.fixture
def run_of(tmp_path):
    script, clock = tmp_path / "train.py", itertools.count(time.time() - 10, 0.001)
    script.write_text(SCRIPT)

    def event(fields):
        places = {key: f"{script}:{fields.get(key, 1)}" for key in ("at", "made_at") if key in fields or key == "at"}
        return SimpleNamespace(**fields | places, stack=[places["at"]], time=next(clock))

    def run_of(*ranks):
        run = events.Run(["python"], 2, tmp_path)
        for rank, own in enumerate(ranks):
            run.processes[rank] = events.Process(rank, [*map(event, [{"kind": "joined", "rank": rank}, *own])])
        return run

    return run_of


def verdicts(run):
    return [finding.verdict for finding in hangs.check(run)]


@pytest.mark.quick
@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param([[call("barrier", GUARDED)], [call("barrier")]], id="one collective from two lines"),
        pytest.param([[call("barrier")] * 2, [call("barrier")]], id="a slow rank"),
        pytest.param([[call("barrier")] * 2, [call("barrier"), {"kind": "error"}, ENDED]], id="a rank that raised"),
        pytest.param([[call("barrier")] * 2, [call("barrier"), {"kind": "gave_up"}, ENDED]], id="sys.exit(1)"),
        pytest.param([[call("barrier"), call("reduce", group="own", members=[0])], [call("barrier"), ENDED]], id="a subgroup"),
        pytest.param([[call("barrier"), call("reduce", is_async=True)], [call("barrier"), call("gather", group="other")]], id="an async call"),
        pytest.param([[call("barrier"), ENDED, {"kind": "joined", "rank": 0}, call("barrier")], [call("barrier"), ENDED]], id="a second start"),
        pytest.param([[call("barrier", is_in_main_thread=False)], [call("reduce")]], id="threads"),
        pytest.param([epoch(900, 16) * 2, epoch(900, 16) * 2], id="equal epochs"),
        pytest.param([(epoch(900, 16) + epoch(90, 15, every=99)) * 3, epoch(900, 16) * 3], id="rank 0 validates in the same loop"),
        pytest.param([epoch(900, 16, is_stream=True, is_exact=False), epoch(70, 16, is_stream=True, is_exact=False)], id="endless streams"),
        pytest.param([epoch(90, 16, is_stream=True, is_under_join=True), epoch(70, 16, is_stream=True, is_under_join=True)], id="join"),
    ],
)  # fmt: skip
def test_what_can_still_end_well_is_no_fail(run_of, ranks):
    assert "FAIL" not in verdicts(run_of(*ranks))
    assert not hangs.is_certain(run_of(*ranks))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        ([[call("barrier", GUARDED)], [ENDED]], "rank 1: ended without it"),
        ([[call("barrier", GUARDED), call("barrier")], [call("barrier"), ENDED]], "train.py:11"),
        ([[call("barrier", GUARDED)], [of_ddp()]], "outside the `if`\n          if rank == 0:"),
        ([[call("all_reduce", agreed="3")], [call("all_reduce", agreed="4")]], "different shapes"),
        ([[call("barrier")], [call("barrier", group="other")]], "different order"),
        ([[of_ddp("buffers", is_training=False)], [call("barrier")]], "net.module(...)"),
        ([[{"kind": "unused", "names": ["head.bias"], "made_at": WRAP}], []], "net = DDP(net, device_ids=[rank], find_unused_parameters=True)"),
        ([epoch(900, 16) * 2, epoch(964, 15) * 2], "in zip(range(int(fewest)), tqdm(data)):"),
        ([epoch(900, 16)[:-1], [*epoch(899, 15), call("barrier")]], "900 on rank 0, 899 on rank 1"),
        ([epoch(900, 16, is_stream=True, is_exact=False), epoch(70, 16, is_stream=True)], "more than 900 on rank 0, 70 on"),
        ([epoch(9, 9, WITH_BREAK)[:-1], [*epoch(8, 8, WITH_BREAK), ENDED]], "9 on rank 0, 8 on rank 1"),
    ],
)  # fmt: skip
def test_a_certain_hang_is_one_fail_that_names_its_cause(run_of, ranks, words):
    run = run_of(*ranks)
    assert verdicts(run) == ["FAIL"]
    assert words in str(hangs.check(run)[0])
    assert hangs.is_certain(run)


@pytest.mark.quick
@pytest.mark.parametrize("loop", [{"at": WITH_BREAK}, {"at": SLICED}, {"every": 8}])
def test_a_hang_that_shortening_may_have_made_is_only_a_note(run_of, loop):
    run = run_of(epoch(1001, 16, **loop)[:-1], [*epoch(1000, 15, **loop), call("barrier")])
    assert verdicts(run) == ["note"]
    assert hangs.is_doubtful(run)


@pytest.mark.quick
def test_validation_on_one_rank_that_pairs_with_the_next_step_is_a_note(run_of):
    assert verdicts(run_of([of_ddp("buffers", is_training=False), {"kind": "enough"}], [of_ddp("buffers")])) == ["note"]


def log_of(*lengths):
    return "\n".join(f"length {length}" for length in lengths)


@pytest.mark.quick
@given(strategies.lists(strategies.integers(9, 40) | strategies.integers(41, 10**6), min_size=1, max_size=6))
def test_lengths_that_differ_still_differ_when_short_and_never_change_later(lengths):
    short = shortening.short_lengths(log_of(*lengths), 16)
    assert all(0 < short[length] <= min(length, 44) for length in lengths)
    assert len(set(short.values())) == len(set(lengths)) or min(short.values()) <= 8
    assert shortening.short_lengths(log_of(*lengths[:2]), 16).items() <= short.items()


@pytest.mark.quick
def test_a_slow_epoch_is_cut_further_but_not_before_a_batch_that_a_rank_has_taken():
    log = log_of(5000, 5001, 2) + "\nbatch 1\nbatch 4\nbatch 3\nslow 0\nbatch 5\nslow 0"
    assert shortening.short_lengths(log, 16) == {5000: 5, 5001: 6, 2: 2}


@pytest.mark.quick
def test_a_run_is_long_enough_when_every_rank_has_begun_a_fifth_epoch(run_of):
    one = [{"kind": "loop"}, {"kind": "step"}, {"kind": "step"}]
    assert outcome.has_seen_enough(run_of(one * 5, one * 5))
    assert not outcome.has_seen_enough(run_of(one * 5, one * 4))
    assert not outcome.has_seen_enough(run_of([{"kind": "loop"}] * 500))


@pytest.mark.quick
def test_a_command_that_had_stood_still_when_it_was_ended_is_not_a_pass(run_of):
    run = run_of([{"kind": "step"}, {"kind": "position", "at": BARRIER}, {"kind": "enough"}])
    assert not outcome.why_it_could_not_run(run, None)
    run.of("enough")[0].time += 25
    assert "train.py:12" in outcome.why_it_could_not_run(run, None)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "gpus"),
    [
        ("torchrun --nproc_per_node=4 a.py --gpus 8", 4),
        ("torchrun --nproc-per-node 3 a.py", 3),
        ("accelerate launch --num_processes 8 a.py", 8),
        ("torchrun --nproc_per_node=gpu a.py", 2),
        ("python a.py --world-size 1 --gpus 3,4", 2),
    ],
)
def test_there_are_as_many_gpus_as_the_command_asks_for(words, gpus):
    assert command.gpus_asked_for(words.split()) == gpus


@pytest.mark.quick
def test_the_command_does_not_join_a_surrounding_job():
    env = dict.fromkeys(
        ["RANK", "LOCAL_WORLD_SIZE", "SLURM_PROCID", "TORCHELASTIC_RUN_ID", "MASTER_PORT", "RANKING"], "3"
    )
    assert command.without_surrounding_job(env | {"MASTER_ADDR": "node7"}) == {
        "RANKING": "3",
        "MASTER_ADDR": "127.0.0.1",
    }


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["no-such-launcher"], "There is no command `no-such-launcher`"),
        (["true"], "started no Python"),
        (["python", "-uI", "a.py"], "With Python's -I"),
        (["bash", "-c", "python3 -W ignore -E a.py"], "With Python's -E"),
        (["python", "absent.py", "-E"], "can't open file"),
        (["python", "absent.py"], "can't open file"),
        (["python", "-c", "import absent"], "No module named 'absent'"),
        (["python", "-c", "pass"], "No optimizer stepped"),
        (["python", "-c", "import sys; sys.exit('no ' + 'data')"], "no data"),
    ],
)
def test_a_command_that_cannot_be_examined_says_why_once_and_exits_2(words, said, tmp_path):
    done = examine("--", *words, cwd=tmp_path)
    assert (done.returncode, done.stdout.count(said)) == (2, 1), done.stdout
    assert done.stdout.splitlines()[-1].startswith("smoke: COULD NOT")


def test_one_ranks_error_is_shown_with_its_own_traceback_and_is_no_hang(tmp_path):
    Path(tmp_path, "train.py").write_text(
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "try:\n"
        "    dist.barrier() if dist.get_rank() == 0 else open('absent.csv')\n"
        "finally:\n"
        "    dist.destroy_process_group()\n"
    )
    done = examine("--", "torchrun", "--nproc_per_node=2", "train.py", cwd=tmp_path)
    assert (done.returncode, done.stdout.count("Traceback")) == (2, 1), done.stdout
    assert "FileNotFoundError" in done.stdout
    assert 'train.py", line 4' in done.stdout
    assert "ddp_smoke" not in done.stdout


@pytest.mark.quick
@pytest.mark.parametrize(
    ("is_waiting", "cpu_seconds", "seconds", "is_stalled"),
    [(True, 0, 25, True), (True, 0, 10, False), (True, 9, 25, False), (False, 0, 25, False)],
)
def test_a_stall_before_training_ends_the_run_only_if_every_rank_waits(
    run_of, is_waiting, cpu_seconds, seconds, is_stalled
):
    waits = {"kind": "position", "at": BARRIER, "is_waiting": True, "cpu_seconds": 0}
    run = run_of([waits, waits], [waits, waits | {"is_waiting": is_waiting, "cpu_seconds": cpu_seconds}])
    for process in run.ranks:
        process.events[-1].time += seconds
    assert outcome.all_wait(run) == is_stalled
    assert ("train.py:12" in outcome.why_it_could_not_run(run, None)) == is_stalled


def test_a_module_with_a_trackers_name_but_not_its_classes_can_be_imported(tmp_path):
    (tmp_path / "neptune.py").touch()
    assert "No optimizer stepped" in examine("--", "python", "-c", "import neptune", cwd=tmp_path).stdout
