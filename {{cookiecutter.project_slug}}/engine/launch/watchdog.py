"""The watchdog: ends the whole job, with one message, when any rank fails or none makes progress.

A batch or a collective must end within the time-out. Any other code may take as long as it visibly works, and may lie
idle for ten time-outs. Two threads watch: `listen` talks to the store, and may block with it; `judge` keeps time.
"""

from __future__ import annotations

import os
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from engine.base.errors import explain, listed, say
from engine.launch.processes import (
    ask_workers_for_their_stacks,
    end_workers,
    is_compiling_or_debugging,
    is_suspended,
    stack_of,
    users_frame,
    work_done,
)

TICK = 0.2  # seconds. Counting ticks, rather than reading a clock, forgives a job that was suspended.
IDLE_TIMEOUTS = 10
RESCUE_SECONDS = 60  # for saving the last good state after a failure


class Watchdog:
    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.period = max(TICK, min(size / 100, timeout / 10))  # between polls, so that the store bears any world
        self.doing, self.is_timed = "starting", True
        self.beats = self.job_beats = 0  # they only grow, and growth is progress
        self.is_slow = self.job_is_slow = False  # in code that is not timed
        self.stop = False  # a wish to save and stop
        self.failure, self.needs_census = "", False
        self.rescue: Callable[[], str] | None = None  # saves what it can after a failure, and says what it did
        self.neighbours: list[int] = []  # the process numbers of this host's ranks
        self.store: Any = None
        self.last_poll = 0.0
        self.main_thread = threading.get_ident()
        self.closed = threading.Event()
        self.hung_up = threading.Event()
        self.has_news = threading.Event()  # wakes the listener
        self.has_polled = threading.Event()
        self.has_heard = threading.Event()  # the listener knows of a failure, and will end this process
        threading.Thread(target=self.judge, daemon=True).start()

    def beat(self, doing: str, timed: bool = True) -> None:
        self.doing, self.is_timed, self.is_slow = doing, timed, False
        self.beats += 1

    def rest(self) -> None:
        """The library hands over to the recipe, whose code is not timed."""
        self.beat("running train.py", timed=False)

    @contextmanager
    def timing(self, doing: str) -> Iterator[None]:
        before = self.doing, self.is_timed
        self.beat(doing)
        yield
        self.beat(*before)

    @contextmanager
    def patience(self, doing: str) -> Iterator[None]:
        """Work that is known to be slow. The others hear of it first: a long call into C can starve our threads."""
        before = self.doing, self.is_timed
        self.beat(doing, timed=False)
        self.is_slow = True
        if self.store and self.size > 1:
            self.has_polled.clear()
            self.has_news.set()
            self.has_polled.wait(TICK)
        yield
        self.beat(*before)

    def judge(self) -> None:
        seen, quiet = (0, 0), 0.0
        signs = SignsOfWork(self)
        while not self.closed.wait(TICK):
            signs.look()
            now = (self.beats, self.job_beats)
            quiet = quiet + TICK if now == seen else 0.0
            seen = now
            if quiet < self.timeout:
                continue
            has_store = time.monotonic() - self.last_poll < self.timeout / 2 + self.period  # or its news is stale
            is_slow = self.is_slow or (self.job_is_slow and has_store)
            may_idle = is_slow and not any(map(is_suspended, self.neighbours))
            if not may_idle or quiet >= self.timeout * IDLE_TIMEOUTS:
                limit = self.timeout * (IDLE_TIMEOUTS if may_idle else 1)
                self.fail(f"No progress for {limit:g} s. If the work is this slow, raise --timeout.", census=True)

    def connect(self, store: Any, address: tuple[str, int]) -> None:
        self.store = store
        self.listener = threading.Thread(target=self.listen, args=(address,), daemon=True)
        self.listener.start()

    def hang_up(self) -> None:
        self.hung_up.set()
        self.has_news.set()
        self.listener.join()

    def listen(self, address: tuple[str, int]) -> None:
        told_beats, told_slow = 0, False
        # The lifeline closes when the store dies. Asking a dead store would print pages of C++ frames.
        with suppress(OSError, RuntimeError), socket.create_connection(address) as lifeline:
            selector = selectors.DefaultSelector()
            selector.register(lifeline, selectors.EVENT_READ)
            while not self.hung_up.is_set() and not selector.select(0):
                if self.failure or self.store.check(["failures"]):
                    self.wind_up()
                beats, is_slow = self.beats, self.is_slow
                self.job_is_slow = self.store.add("slow", is_slow - told_slow) > 0
                self.job_beats = self.store.add("beats", beats != told_beats)
                if self.store.add("stop", self.stop):
                    self.stop = True
                told_beats, told_slow = beats, is_slow
                self.last_poll = time.monotonic()
                self.has_polled.set()
                self.has_news.wait(self.period)
                self.has_news.clear()
        if self.has_heard.is_set():
            quit_now(f"Rank {self.rank} stops; another rank's output says why.")
        if not self.hung_up.is_set():
            lost = (
                f"error on rank {self.rank}: Lost rank 0 at {address[0]}. It, or its torchrun, was killed or cut off."
            )
            self.end_alone(self.failure if self.failure and not self.needs_census else lost)

    def wind_up(self) -> NoReturn:
        """The first rank to fail speaks for all, before any exits, so that no connection error buries the cause."""
        store, answer_seconds = self.store, 1.4 + self.period
        speaks = bool(self.failure) and store.add("failures", 1) == 1
        self.has_heard.set()
        light_fuse(RESCUE_SECONDS + 5 * answer_seconds)
        store.set(f"at/{self.rank}", f"on {socket.gethostname()}, {self.position()}")
        if speaks:
            complain(self.failure + self.census(answer_seconds) if self.needs_census else self.failure)
            store.set("speaker", f"rank {self.rank} on {socket.gethostname()}")
        wait_until(lambda: store.check(["speaker"]), 2 * answer_seconds)
        speaker = store.get("speaker").decode() if store.check(["speaker"]) else "another rank"
        if self.rank == 0:
            complain(self.try_rescue())
            store.set("rescued", "yes")
        elif wait_until(lambda: store.check(["at/0"]), answer_seconds):  # or the launcher would cut its saving short
            wait_until(lambda: store.check(["rescued"]), RESCUE_SECONDS)
        store.add("heard", 1)
        if self.rank == 0:  # it may serve the store, so it outlasts the others' questions
            wait_until(lambda: store.add("heard", 0) == self.size, answer_seconds)
        time.sleep(0 if speaks else TICK)  # so that the launcher names the speaker as the first to fail
        quit_now("" if speaks else f"Rank {self.rank} stops; the output of {speaker} says why.")

    def census(self, seconds: float) -> str:
        keys = [f"at/{rank}" for rank in range(self.size)]
        wait_until(lambda: self.store.check(keys), seconds)
        ranks_at: dict[str, list[int]] = {}
        for rank, key in enumerate(keys):
            place = self.store.get(key).decode() if self.store.check([key]) else "no answer"
            ranks_at.setdefault(place, []).append(rank)
        return "".join(f"\n  rank {listed(ranks, most=16)}: {place}" for place, ranks in ranks_at.items())

    def fail(self, message: str, census: bool = False) -> NoReturn:
        light_fuse(2 * RESCUE_SECONDS)
        if not self.failure:
            self.needs_census = census
            self.failure = f"error on rank {self.rank}: {message}"
        self.has_news.set()
        if self.store and self.has_heard.wait(30 * TICK):
            self.listener.join()  # it ends the process
        lines = [self.failure]
        if census:
            lines.append(f"  rank {self.rank}: {self.position()}")
        if census and self.store:
            lines.append("  rank 0's host: no answer")
        self.end_alone("\n".join(lines))

    def end_alone(self, message: str) -> NoReturn:
        complain(message)
        quit_now(self.try_rescue())

    def try_rescue(self) -> str:
        """In a thread of its own, since it may hang: on a device that waits for a lost rank, or on a disk."""
        rescue, self.rescue = self.rescue, None
        if rescue is None:
            return ""
        outcome = ["The state since the last checkpoint could not be saved in time."]

        def attempt() -> None:
            try:
                outcome.append(rescue())
            except Exception as error:
                outcome.append(f"The state since the last checkpoint could not be saved: {explain(error)}")

        within(RESCUE_SECONDS, attempt)
        return outcome[-1]

    def position(self) -> str:
        """What the main thread is doing, and its innermost line outside the libraries. Loader workers print theirs."""
        if self.doing.startswith("fetching") and not (self.failure and not self.needs_census):
            ask_workers_for_their_stacks()
        frame = users_frame(stack_of(self.main_thread))
        if frame.f_code is Watchdog.fail.__code__:
            return self.doing
        return f"{self.doing}, at {frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"


class SignsOfWork:
    """Beats for a main thread that is silent but visibly at work, and says now and then where it is."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog = watchdog
        self.beats = 0
        self.silent_ticks = 0
        self.work: float | None = None

    def look(self) -> None:
        watchdog = self.watchdog
        if watchdog.beats != self.beats:
            self.beats, self.silent_ticks, self.work = watchdog.beats, 0, None
            return
        self.silent_ticks += 1
        is_untimed = not watchdog.is_timed and not self.is_in_collective()
        watchdog.is_slow = is_untimed
        if is_compiling_or_debugging() or (is_untimed and self.has_worked()):
            watchdog.beats += 1
            self.beats += 1
        if is_untimed and self.silent_ticks % self.ticks_in(watchdog.timeout) == 0:
            within(TICK, lambda: say(f"Rank {watchdog.rank} is still {watchdog.position()}."))

    def is_in_collective(self) -> bool:
        innermost = stack_of(self.watchdog.main_thread)[:1]
        return any(frame.f_code.co_filename.endswith("distributed_c10d.py") for frame in innermost)

    def has_worked(self) -> bool:
        """Whether it used over a twentieth of a core lately. Idle threads use less."""
        if self.silent_ticks % self.ticks_in(self.watchdog.timeout):
            return False
        before, self.work = self.work, work_done()
        return before is not None and self.work - before > self.watchdog.timeout / 20

    def ticks_in(self, seconds: float) -> int:
        return max(1, round(min(seconds, 1e9) / TICK))


def wait_until(done: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, TICK / 20
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(1.2 * pause, 1)
    return True


def within(seconds: float, action: Callable[[], object]) -> None:
    """Do something that may fail or block, such as printing to a full or closed pipe, and go on regardless."""

    def attempt() -> None:
        with suppress(Exception):
            action()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)


def complain(message: str) -> None:
    within(1, sys.stdout.flush)
    if message:
        within(1, lambda: print(message, file=sys.stderr, flush=True))


def light_fuse(seconds: float) -> None:
    """Whatever else goes wrong on the way out, the process ends."""
    fuse = threading.Timer(seconds, os._exit, [1])
    fuse.daemon = True
    fuse.start()


def quit_now(message: str) -> NoReturn:
    """Exit from any thread, even while the main one is stuck in a collective."""
    complain(message)
    within(1, end_workers)
    os._exit(1)
