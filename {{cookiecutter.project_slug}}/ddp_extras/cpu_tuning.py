"""Ranks that share a machine's cores: fewer threads each and, if they compute there, a share of the cores each."""

from __future__ import annotations

import ctypes
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's numbers for mallopt


@contextmanager
def tuned_for_cpu(device: torch.device, all_gather: Callable[[Any], list[Any]]) -> Iterator[None]:
    """Every rank must enter it, after loading its data with all cores. Only the allocator's settings outlast it."""
    host = socket.gethostname()
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    places = all_gather((host, cores))
    is_shared = sum(other == host for other, _ in places) > 1
    rivals = [rank for rank, place in enumerate(places) if place == (host, cores)]  # a launcher may have bound each
    with ExitStack() as undo:
        if is_shared and "OMP_NUM_THREADS" not in os.environ:  # torchrun sets it; other launchers do not
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(1, torch.get_num_threads() // len(rivals)))
        if is_shared and device.type == "cpu" and sys.platform == "linux":
            undo.callback(for_each_thread, os.sched_setscheduler, os.sched_getscheduler(0), os.sched_getparam(0))
            for_each_thread(os.sched_setscheduler, os.SCHED_BATCH, os.sched_param(0))  # or gloo's pre-empt each other
            with suppress(OSError, AttributeError):
                ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)  # reuse freed tensors rather than map them anew,
                ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**28)  # and keep up to 256 MiB for that
            if len(cores) % len(rivals) == 0:  # or one rank's gloo threads wait behind another rank's work
                share = len(cores) // len(rivals)
                start = rivals.index(dist.get_rank()) * share
                undo.callback(for_each_thread, os.sched_setaffinity, cores)
                for_each_thread(os.sched_setaffinity, cores[start : start + share])
        yield


def for_each_thread(change: Callable[..., None], *arguments: Any) -> None:
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):  # it has ended, or the system forbids the change
            change(int(thread), *arguments)
