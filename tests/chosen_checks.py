"""smoke.py of $PROJECT with the checks in $CHECKS, or all. Its ranks are forked and not observed, to save seconds."""

import multiprocessing
import os
import sys

from processes import rank_envs

sys.path[0] = os.environ["PROJECT"]

from ddp_smoke import launching, project  # noqa: E402
from ddp_smoke.observer.command import Report  # noqa: E402


def run_rank(folder, env):
    os.environ.update({name: str(value) for name, value in env.items()})
    with (folder / "output").open("a") as output:
        os.dup2(output.fileno(), 2)
    project.main("")


def fork_ranks(command, folder, **_):
    ranks = [multiprocessing.Process(target=run_rank, args=(folder, env)) for env in rank_envs(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return Report([])


launching.observe = fork_ranks
if "CHECKS" in os.environ:
    chosen = ["one_process", *os.environ["CHECKS"].split()]
    project.CHECKS = [check for check in project.CHECKS if check.__name__ in chosen]
project.main("")
