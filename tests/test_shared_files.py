"""The finding that several ranks write one file, from hand-made events."""

from pathlib import Path

import pytest

from ddp_smoke.observer.checks.files import shared_files
from ddp_smoke.observer.events import Event, Process, Run

pytestmark = pytest.mark.quick
BARRIER = Event(kind="collective", at="train.py:90")


def wrote(path="/data/last.pt", at="train.py:1", replaces=True, has_group=True, **ranks):
    return Event(kind="wrote", path=path, at=at, replaces=replaces, has_group=has_group, ranks=ranks)


def findings(*ranks):
    processes = {rank: Process(rank, [Event(kind="joined", rank=rank), *own]) for rank, own in enumerate(ranks)}
    return shared_files(Run([], len(ranks), Path("/nowhere"), processes))


@pytest.mark.parametrize(
    ("first", "second", "verdicts"),
    [
        ([wrote()], [wrote()], ["FAIL"]),
        ([wrote("/1.pt"), BARRIER, wrote("/2.pt")], [wrote("/1.pt"), BARRIER, wrote("/2.pt")], ["FAIL"]),
        ([wrote(), BARRIER], [BARRIER, wrote()], ["note"]),
        ([wrote(replaces=False)], [wrote(replaces=False)], ["note"]),
        ([wrote(), wrote()], [], ["ok"]),
        ([wrote("/0.pt")], [wrote("/1.pt")], ["ok"]),
        ([wrote("/data/cache.lock")], [wrote("/data/cache.lock")], []),
        ([wrote("/data/clock")], [wrote("/data/clock")], ["FAIL"]),
        ([wrote(f"{Path.home()}/.cache/fonts")], [wrote(f"{Path.home()}/.cache/fonts")], []),
        ([BARRIER, wrote(at=BARRIER.at)], [BARRIER, wrote(at=BARRIER.at)], []),
    ],
)
def test_only_ranks_that_replace_the_users_file_at_one_time_fail_and_once_a_line(first, second, verdicts):
    assert [finding.verdict for finding in findings(first, second)] == verdicts


@pytest.mark.parametrize(
    ("source", "fix"),
    [
        ("torch.save(\n    state, path)", "if rank == 0:\n    torch.save(\n        state, path)"),
        ("with open(p, 'w') as f:\n    f.write(x)", "if rank == 0:\n    with open(p, 'w') as f:\n        f.write(x)"),
        ("with open(p, 'w') as f:\n    for x in loader:\n        step(x)", "with open(p if rank == 0 else os.devnull, 'w') as f:"),
        ("log = open(log, 'w')", "log = open(log if rank == 0 else os.devnull, 'w')"),
        (
            "data = Graphs(root)",
            "if rank != 0:\n    torch.distributed.barrier()  # rank 0 goes first\ndata = Graphs(root)\nif rank == 0:\n    torch.distributed.barrier()",
        ),
    ],
)  # fmt: skip
def test_the_fix_leaves_every_rank_its_variables_and_its_training(tmp_path, source, fix):
    (tmp_path / "train.py").write_text(source)
    at = f"{tmp_path}/train.py:1"
    assert findings([wrote(at=at, rank=0)], [wrote(at=at, rank=1)])[0].fix == fix


def test_a_variable_named_rank_that_is_not_the_rank_is_not_used():
    assert "if torch.distributed.get_rank() == 0" in findings([wrote(rank=8)], [wrote(rank=8)])[0].fix
