"""The watchdog: ends the whole job, with one message, when any rank fails or none makes progress."""

from __future__ import annotations

import multiprocessing
import os
import select
import signal
import socket
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from engine.errors import say

TICK = 0.2  # seconds. Counting ticks, rather than reading a clock, forgives a job that was suspended.
PEER_LOST = "Lost contact with another rank. One that does not answer was killed (out of memory?) or cut off."


class Watchdog:
    """Two threads: `listen` talks to the store, and may block with it; `judge` keeps time, and never blocks."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.store: Any = None
        self.doing, self.beats, self.job_beats = "starting", 0, 0
        self.slow = self.job_slow = False  # in work that may take any time
        self.stop = False  # a wish to save and stop
        self.failure, self.census = "", False
        self.closed, self.hung_up = threading.Event(), threading.Event()
        self.main_thread = threading.get_ident()
        threading.Thread(target=self.judge, daemon=True).start()

    def beat(self, doing: str) -> None:
        self.doing = doing
        self.beats += 1

    @contextmanager
    def patience(self, doing: str) -> Iterator[None]:
        """Slow work, with no collective in it. Told to the store at once: a long call can starve our threads."""
        self.beat(doing)
        if self.store:
            self.store.add("slow", 1)
        self.slow = True
        yield
        self.slow = False
        self.beat(f"waiting for the others after {doing}")
        if self.store:
            self.store.add("slow", -1)

    def judge(self) -> None:
        seen, quiet = None, 0.0
        while not self.closed.wait(TICK):
            if quiet and is_compiling_or_debugging():
                self.beats += 1
            if seen != (seen := (self.beats, self.job_beats)):
                quiet, self.job_slow = 0.0, False
            elif (quiet := quiet + TICK) >= self.timeout:
                if not (self.slow or self.job_slow):
                    self.fail(f"No progress for {self.timeout:g} s. If a batch is this slow, raise --timeout.", True)
                if self.slow or self.rank == 0:
                    say(f"Rank {self.rank} is still {self.position()}.")
                seen = None

    def connect(self, store: Any, address: tuple[str, int]) -> None:
        self.store, self.listener = store, threading.Thread(target=self.listen, args=(store, address), daemon=True)
        self.listener.start()

    def listen(self, store: Any, address: tuple[str, int]) -> None:
        told, failing = 0, False
        # The lifeline closes when the store dies. Asking a dead store would print pages of C++ frames.
        with suppress(OSError, RuntimeError), socket.create_connection(address) as lifeline:
            while not self.hung_up.wait(TICK) and not select.select([lifeline], [], [], 0)[0]:
                self.job_beats = store.add("beats", told != (told := self.beats))
                self.job_slow |= store.add("slow", 0) > 0
                if store.add("stop", self.stop):
                    self.stop = True
                if failing := bool(self.failure or store.check(["failures"])):
                    self.wind_up(store)
        if failing:
            quit_now(f"Rank {self.rank} stops; another rank's output says why.")
        if not self.hung_up.is_set():
            lost = f"Lost rank 0 at {address[0]}. It, or its torchrun, was killed or cut off."
            quit_now(self.failure if self.failure and not self.census else f"error on rank {self.rank}: {lost}")

    def wind_up(self, store: Any) -> None:
        """The first rank to fail speaks for all, before any exits, so that no connection error buries the cause."""
        if not store.check([f"at/{self.rank}"]):
            store.set(f"at/{self.rank}", f"on {socket.gethostname()}, {self.position()}")
        if speaks := bool(self.failure) and store.add("failures", 1) == 1:
            keys = [f"at/{rank}" for rank in range(self.size)]
            wait_until(lambda: store.check(keys), ticks=8)
            places: dict[str, list[int]] = {}
            for rank, key in enumerate(keys if self.census else []):
                places.setdefault(store.get(key).decode() if store.check([key]) else "no answer", []).append(rank)
            table = [f"  rank {', '.join(map(str, ranks))}: {place}" for place, ranks in places.items()]
            print("\n".join([self.failure, *table]), file=sys.stderr, flush=True)
            store.compare_set("speaker", "", f"rank {self.rank} on {socket.gethostname()}")
        if store.check(["speaker"]):
            speaker = store.get("speaker").decode()
            store.add("heard", 1)
            if self.rank == 0:  # it may serve the store, so it outlasts the others' questions
                wait_until(lambda: store.add("heard", 0) == self.size, ticks=5)
            time.sleep(0 if speaks else TICK)  # so that the launcher names the speaker as the first to fail
            quit_now("" if speaks else f"Rank {self.rank} stops; the output of {speaker} says why.")

    def fail(self, message: str, census: bool = False) -> NoReturn:
        if not self.failure:
            self.census, self.failure = census, f"error on rank {self.rank}: {message}"
        if self.store:
            self.listener.join(30 * TICK)  # it ends the process, unless the store is out of reach
        here = f"\n  rank {self.rank}: {self.position()}" + "\n  rank 0's host: no answer" * bool(self.store)
        quit_now(self.failure + here * census)

    def position(self) -> str:
        """What the main thread is doing, and its innermost line outside the libraries. Loader workers print theirs."""
        if self.doing.startswith("fetching") and sys.platform != "win32":
            for worker in workers():
                os.kill(worker.pid, signal.SIGUSR2)
        libraries = ("-packages", sysconfig.get_path("stdlib"), "<")
        stack = list(traceback.walk_stack(sys._current_frames()[self.main_thread]))
        ours = [(frame, line) for frame, line in stack if not any(x in frame.f_code.co_filename for x in libraries)]
        frame, line = (ours or stack)[0]
        if frame.f_code is Watchdog.fail.__code__:
            return self.doing
        return f"{self.doing}, at {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"


def wait_until(done: Callable[[], bool], ticks: int) -> None:
    for _ in range(10 * ticks):
        if done():
            return
        time.sleep(TICK / 10)


def is_compiling_or_debugging() -> bool:
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(frame.f_code.co_filename.endswith(("convert_frame.py", "compile_fx.py", "bdb.py")) for frame in frames)


def workers() -> list[Any]:
    return [child for child in multiprocessing.active_children() if child.daemon]


def kill_workers() -> None:
    for worker in workers():
        worker.kill()


def quit_now(message: str) -> NoReturn:
    """Exit from any thread, even while the main one is stuck in a collective."""
    sys.stdout.flush()
    print(message, end="\n" * bool(message), file=sys.stderr, flush=True)
    kill_workers()
    os._exit(1)
