"""Ends all ranks, with one message, when any fails, dies or freezes. It also says where a long wait stands.

Two threads run beside the main one: `listen` talks to the store, and may block with it; `watch` keeps time.
"""

from __future__ import annotations

import faulthandler
import gc
import math
import multiprocessing
import os
import selectors
import signal
import socket
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch.distributed as dist

from ddp_extras.advice import PEER_LOST
from ddp_extras.roll_call import Member, call_roll, gloo_interface, reach_store

TICK = 0.2  # seconds
READING_FRAMES = threading.Lock()
FOREVER = timedelta(days=7)
SILENT_TIMEOUTS = 10  # allowed to a rank that may only be in a long call into C, which starves its threads


class Lifeline:
    """`job` has rank, size, timeout and seconds_left, the deadline. `fail(message)` must call tell_all_ranks."""

    untimed = 0  # ticks since the last deadline. A forward pass resets it, since a few steps may fit between two ticks.

    def __init__(self, job: Any, address: str, port: int, fail: Callable[[str], object]) -> None:
        self.job, self.address, self.port, self.fail = job, address, port, fail
        self.period = max(TICK, min(job.size / 100, job.timeout / 10))  # between polls, so any number of ranks may ask
        self.main_thread, self.cleanup = threading.get_ident(), ExitStack()
        self.closed, self.has_news = threading.Event(), threading.Event()
        self.listener = threading.Thread(target=self.listen, daemon=True)
        self.neighbours: list[Member] = []  # the ranks whose processes this one can see
        self.failure = ""
        self.is_ending = False  # the listener knows of a failure, and will end this process
        self.polls = self.work = self.excuses = 0  # counters; the last two grow with any rank's reports

    def __enter__(self) -> Lifeline:
        if self.job.size > 1:
            self.connect()
            self.listener.start()
        if signal.getsignal(signal.SIGUSR2) == signal.SIG_DFL:  # loader workers inherit this, to show their stacks
            faulthandler.register(signal.SIGUSR2, file=2, all_threads=False)
            self.cleanup.callback(faulthandler.unregister, signal.SIGUSR2)
        threading.Thread(target=self.watch, daemon=True).start()
        return self

    def connect(self) -> None:
        job = self.job
        self.socket = self.cleanup.enter_context(reach_store(self.address, self.port, job.timeout))
        advice = "Another program may have that port: choose another."
        message = f"No answer from MASTER_ADDR={self.address} MASTER_PORT={self.port}. {advice}"
        impatience = threading.Timer(job.timeout, self.fail, [message])
        impatience.start()
        server = dist.TCPStore(self.address, self.port, timeout=FOREVER)
        impatience.cancel()
        me = Member(job.rank, job.size, socket.gethostname(), self.socket.getsockname()[0], os.getpid())
        self.store: Any  # torch 2.6 declares no type for Store.check
        self.store, members = call_roll(server, me, job.timeout, has_met=hasattr(job, "attempt"))
        self.node = f"{me.host} {me.ip}"  # containers on several nodes may have one host name
        self.neighbours = [m for m in members if (m.host, m.ip) == (me.host, me.ip) and process_state(m.pid)]
        if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := gloo_interface(members)):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            self.cleanup.callback(os.environ.pop, "GLOO_SOCKET_IFNAME", None)

    def __exit__(self, *_: object) -> None:
        self.job.seconds_left = math.inf
        self.closed.set()
        self.has_news.set()
        if self.listener.is_alive():
            self.listener.join(60)  # left in a call to the store, it could abort the exit
        self.cleanup.close()

    def watch(self) -> None:
        job = self.job
        ticks = math.ceil(min(job.timeout, 1e9) / TICK)  # counting ticks forgives a job that was suspended
        stalled = unanswered = polls = work = 0
        while not self.closed.wait(TICK):
            is_waiting = self.is_waiting()
            if is_compiling_or_debugging():
                self.extend_deadline()
            untimed = self.untimed = self.untimed + 1 if job.seconds_left == math.inf else 0
            stalled = stalled + 1 if is_waiting and work == self.work else 0
            unanswered = unanswered + 1 if polls == self.polls else 0
            polls, work = self.polls, self.work
            is_reminder_due = untimed % ticks == 0 and (untimed // ticks).bit_count() == 1  # 1, 2, 4... time-outs
            if is_reminder_due and (job.rank == 0 or not is_waiting):
                complain(f"After {untimed * TICK:.0f} s, rank {job.rank} is still {self.position()}.")
            if stalled > ticks:
                is_frozen = unanswered > ticks or any(process_state(m.pid) == "T" for m in self.neighbours)
                if is_frozen or stalled > ticks * SILENT_TIMEOUTS:
                    seconds = job.timeout * (1 if is_frozen else SILENT_TIMEOUTS)
                    self.fail(f"No progress for {seconds:g} s: a rank is frozen or cut off, or all wait for another.")

    def listen(self) -> None:
        job = self.job
        with suppress(OSError, RuntimeError), selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            while not selector.select(0):  # the socket closes with the store, which it would be noisy to ask then
                if self.closed.is_set():
                    return self.say_goodbye()
                if self.failure or self.store.check(["failures"]):
                    self.end_together()
                is_waiting = self.is_waiting()
                work = self.store.add("work", not is_waiting)
                excuses = self.store.add("excuses", is_compiling_or_debugging())
                if excuses > self.excuses or (is_waiting and work > self.work):  # who works has a deadline of its own
                    self.extend_deadline()
                self.polls, self.work, self.excuses = self.polls + 1, work, excuses
                gone = [f"left/{m.rank}" for m in self.neighbours if process_state(m.pid) in ("", "Z")]
                if gone and not self.store.check(gone):
                    self.failure = self.failure or PEER_LOST
                self.has_news.wait(self.period)
        if self.is_ending:
            quit_now(f"Rank {job.rank} stops; another rank's output says why.")
        if not self.closed.is_set():
            lost = f"Lost rank 0 at {self.address}. It, or its torchrun, was killed or cut off."
            quit_now(f"error on rank {job.rank}: {self.failure if self.has_own_cause() else lost}")

    def say_goodbye(self) -> None:
        self.store.add(f"left/{self.job.rank}", 1)
        if self.job.rank == 0:  # it may serve the store, so it goes last
            self.wait_for([f"left/{rank}" for rank in range(self.job.size)], 30)

    def tell_all_ranks(self, message: str) -> NoReturn:
        self.failure = self.failure or message.rstrip()
        self.has_news.set()
        if self.listener.is_alive():
            self.listener.join(6)  # it ends the process, if the store answers
        lines = [f"error on rank {self.job.rank}: {self.failure}"]
        if not self.has_own_cause():
            lines.append(f"  rank {self.job.rank}: {self.position(with_workers=True)}")
            lines += ["  rank 0's host: no answer"] if self.job.size > 1 else []
        quit_now("" if self.is_ending else "\n".join(lines))

    def end_together(self) -> NoReturn:
        """The first rank to fail speaks for all, before any exits, so that no connection error buries the cause."""
        store, rank, everyone = self.store, self.job.rank, range(self.job.size)
        speaks = bool(self.failure) and store.add("failures", 1) == 1
        self.is_ending = True
        threading.Timer(10, os._exit, [1]).start()
        store.set(f"at/{rank}", f"on {socket.gethostname()}, {self.position(with_workers=True)}")
        if speaks:
            complain(f"error on rank {rank}: {self.failure}{'' if self.has_own_cause() else self.positions()}")
            store.set("speaker", f"rank {rank} on {socket.gethostname()}")
        speaker = store.get("speaker").decode() if self.wait_for(["speaker"], 4) else "another rank"
        store.add(f"left/{rank}", 1)
        if rank == 0:
            self.wait_for([f"left/{other}" for other in everyone if store.check([f"at/{other}"]) or speaks], 1.5)
        time.sleep(0 if speaks else TICK)  # so that the launcher names the speaker as the first to fail
        quit_now("" if speaks else f"Rank {rank} stops; the output of {speaker} says why.")

    def positions(self) -> str:
        keys = [f"at/{rank}" for rank in range(self.job.size)]
        self.wait_for(keys, min(3, 1.4 + self.period))
        ranks_at: dict[str, list[str]] = {}
        for rank, key in enumerate(keys):
            position = self.store.get(key).decode() if self.store.check([key]) else "no answer"
            ranks_at.setdefault(position, []).append(str(rank))
        return "".join(f"\n  rank {', '.join(ranks)}: {position}" for position, ranks in ranks_at.items())

    def position(self, with_workers: bool = False) -> str:
        """The main thread's innermost line outside the libraries. Loader workers that it waits for print theirs."""
        stack = stack_of(self.main_thread)
        if with_workers and not self.has_own_cause() and is_in(stack, "dataloader.py"):
            for worker in loader_workers():
                os.kill(worker.pid, signal.SIGUSR2)
            time.sleep(TICK)
        if is_in(stack, "lifeline.py"):
            return "reporting an error"
        libraries = ("-packages", sysconfig.get_path("stdlib"), "<")
        frame = next((f for f in stack if not any(part in f.f_code.co_filename for part in libraries)), stack[0])
        doing = "waiting for other ranks at" if self.is_waiting() else "at"
        return f"{doing} {frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"

    def wait_for(self, keys: list[str], seconds: float) -> bool:
        """Unlike store.wait, it is silent when the time is up."""
        deadline = time.monotonic() + seconds
        while not (found := self.store.check(keys)) and time.monotonic() < deadline:
            time.sleep(self.period / 20)
        return bool(found)

    def has_own_cause(self) -> bool:
        return bool(self.failure) and not self.failure.startswith(("No progress", PEER_LOST))

    def is_waiting(self) -> bool:
        return is_in(stack_of(self.main_thread)[:1], "distributed_c10d.py")

    def extend_deadline(self) -> None:
        if self.job.seconds_left < self.job.timeout:
            self.job.seconds_left = self.job.timeout


def lift_torch_timeout() -> None:
    """For a loop with deadlines. Torch's own would end the ranks that wait for one that compiles or sits in pdb."""
    with suppress(AttributeError):
        set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # its older name
        set_timeout(FOREVER)


def current_frames() -> dict[int, FrameType]:
    """Python 3.11 can deadlock if it collects garbage within this call."""
    with READING_FRAMES, ExitStack() as restore:
        if gc.isenabled():
            gc.disable()
            restore.callback(gc.enable)
        return sys._current_frames()


def stack_of(thread: int) -> list[FrameType]:
    """Innermost first."""
    top = current_frames().get(thread)
    return [frame for frame, _ in traceback.walk_stack(top)] if top else []


def is_in(stack: list[FrameType], *files: str) -> bool:
    return any(frame.f_code.co_filename.endswith(files) for frame in stack)


def is_compiling_or_debugging() -> bool:
    files = ("convert_frame.py", "compile_fx.py", "bdb.py")
    return any(is_in(stack_of(thread), *files) for thread in current_frames())


def process_state(pid: int) -> str:
    """Linux's letter, such as T for suspended and Z for dead. Empty if there is no such process, or no /proc."""
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return ""
    except OSError:  # such as too many open files
        return "?"


def loader_workers() -> list[Any]:
    return [child for child in multiprocessing.active_children() if child.daemon]


def end_worker_with_its_rank() -> None:
    """Torch's workers notice that their rank was killed, but then wait for ever to hand over a batch."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    if is_in([frame for frame, _ in traceback.walk_stack(sys._getframe())], "dataloader.py"):
        threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()


os.register_at_fork(after_in_child=end_worker_with_its_rank)
os.register_at_fork(  # or a child could start with garbage collection off
    before=READING_FRAMES.acquire, after_in_parent=READING_FRAMES.release, after_in_child=READING_FRAMES.release
)


def complain(message: str) -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    with suppress(OSError, ValueError):
        print(message, end="\n" if message else "", file=sys.stderr, flush=True)


def quit_now(message: str) -> NoReturn:
    """Exit from any thread, even while the main one is stuck in a collective."""
    threading.Timer(2, os._exit, [1]).start()  # printing may block
    complain(message)
    for worker in loader_workers():
        worker.kill()
    os._exit(1)
