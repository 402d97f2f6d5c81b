"""The world: this process among the others, from joining to leaving."""

from __future__ import annotations

import gc
import os
import signal
import socket
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported after the group is made, it would keep gloo's threads alive to abort the exit

from engine.base.errors import Stopped, UserError, cure_for, explain, say
from engine.launch.devices import (
    Member,
    choose_device,
    hides_devices_from_neighbours,
    obstacle,
    own_cores,
    probe_hardware,
    tune_process,
)
from engine.launch.messages import broadcast_value, receive_value, send_value
from engine.launch.place import Place, read_place
from engine.launch.processes import STOP_SIGNALS
from engine.launch.rendezvous import FOREVER, gloo_interface, open_store, roll_call, store_client
from engine.launch.watchdog import Watchdog, complain

STOPPED_STATUS = 75  # the conventional "try again later"
PEER_LOST = "Lost contact with another rank. One that does not answer was killed (out of memory?) or cut off."
REPLACED_HANDLERS: dict[int, Any] = {}  # of the signals that now ask for a stop


class World:
    """As a context manager, it turns a failure on any rank into one message and a non-zero exit of all.

    `barrier`, `share`, `gather` and `all_gather` are collectives: every rank must call them.
    """

    def __init__(self) -> None:
        self.place, self.rank, self.size = Place(), 0, 1
        self.device = torch.device("cpu")
        self.started = time.monotonic()
        self.cleanup = ExitStack()
        self.has_joined = False
        self.connected = False  # to a store that other processes can reach
        self.barriers: list[Any] = []
        self.job = os.environ.get("SLURM_JOB_ID") or uuid.uuid4().hex  # stays the same when the job is restarted
        self.restarted = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"

    def __enter__(self) -> World:
        try:
            self.place = read_place(os.environ)
        except UserError as error:
            raise SystemExit(f"error: {error}") from None
        self.rank, self.size = self.place.rank, self.place.size
        return self

    def join(self, device: str, timeout: float) -> None:
        """Hold the roll-call, take a device, and make the process group."""
        self.watchdog = Watchdog(self.rank, self.size, timeout)
        self.has_joined = True
        self.cleanup.callback(self.watchdog.closed.set)
        me = Member(self.rank, self.size, socket.gethostname(), pid=os.getpid(), local_rank=self.place.local_rank)
        me.cores = own_cores()
        if device != "cpu":
            probe_hardware(me)
        store, members = self.meet(me) if self.place.address else (dist.HashStore(), [me])
        self.device = choose_device(device, me, members)
        neighbours = [member for member in members if (member.host, member.ip) == (me.host, me.ip)]
        self.first_on_host = neighbours[0].rank == self.rank
        self.watchdog.neighbours = [member.pid for member in neighbours]
        tune_process(self.device, neighbours, me)
        self.me, self.neighbours = me, neighbours
        backend = "gloo"
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device)
            backend = f"cpu:gloo,{self.device.type}:{me.backend}" if me.backend else backend
        over = f" over {backend}" if self.connected else ""
        fallback = f" ({obstacle(me)})" if device == "auto" and obstacle(me) else ""
        self.say(f"{self.size} rank(s) on {self.device.type}{over}{fallback}")
        if self.device.type == "cuda" and hides_devices_from_neighbours(neighbours):
            self.say("Each rank sees one GPU, with which NCCL can fail. If it does, ask Slurm for --gpus-per-node.")
        self.make_group(backend, store, members)
        self.watchdog.rest()

    def meet(self, me: Member) -> tuple[dist.Store, list[Member]]:
        store = open_store(self.place, me, self.watchdog)
        attempt, members = roll_call(store, self.place, me, self.watchdog)
        self.job = store.compare_set("job", "", self.job).decode()
        self.restarted |= attempt > 1
        own_client = dist.PrefixStore(f"watchdog{attempt}", store_client(self.place))
        self.watchdog.connect(own_client, (self.place.address, self.place.port))
        self.store = store  # rank 0 may serve it, so it must outlive the group
        self.connected = True
        return dist.PrefixStore(f"group{attempt}", store), members

    def make_group(self, backend: str, store: dist.Store, members: list[Member]) -> None:
        """A lone process gets a group too, so that a collective in an edited recipe works on any number."""
        if self.size == 1 and dist.is_initialized():  # in a notebook that has made its own
            return
        self.watchdog.beat("connecting to the other ranks (check GLOO_SOCKET_IFNAME and firewalls)")
        interface = gloo_interface(members)
        chosen = os.environ.get("GLOO_SOCKET_IFNAME") if self.size > 1 else None
        with variables({"GLOO_SOCKET_IFNAME": chosen or interface} if interface else {}):
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=FOREVER)
        self.cleanup.callback(dist.destroy_process_group)
        if self.size > 1 and self.device.type != "cpu":  # NCCL connects at its first call, which would be DDP's
            self.watchdog.beat(
                "connecting the devices (set NCCL_DEBUG=INFO; try NCCL_SOCKET_IFNAME, NCCL_P2P_DISABLE=1)"
            )
            probe = torch.ones(1, device=self.device)
            dist.all_reduce(probe)
            probe.item()

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        failed = error is not None and not isinstance(error, Stopped)
        if error and failed and self.connected:
            self.fail_together(error)
        rescued = self.watchdog.try_rescue() if failed and self.has_joined else ""
        if self.connected:
            self.leave(trace)
        self.cleanup.close()
        if isinstance(error, Stopped):
            self.say(str(error))
            raise SystemExit(STOPPED_STATUS)
        if failed and self.size > 1 and not isinstance(error, SystemExit):
            # All ranks hit the same error. The first gives the others time, then speaks; the launcher ends the rest.
            is_first = (self.rank if self.place.local_rank is None else self.place.local_rank) == 0
            time.sleep(0.6 if is_first else 5)
        if error and (isinstance(error, UserError) or cure_for(error)):
            raise SystemExit(f"error: {explain(error)}\n{rescued}".rstrip()) from None
        complain(rescued)

    def fail_together(self, error: BaseException) -> None:
        if isinstance(error, dist.DistNetworkError) or "gloo/transport" in str(error):
            self.watchdog.fail(f"{PEER_LOST}\n  ({str(error)[:200].splitlines()[0]})", census=True)
        self.watchdog.fail(explain(error))

    def leave(self, trace: Any) -> None:
        try:
            self.barrier()  # still watched, since rank 0 may be slow to write its last file
        except RuntimeError as error:
            self.fail_together(error)
        self.watchdog.hang_up()  # before rank 0 can leave, and take the store with it
        time.sleep(0.02)  # for gloo's threads to let go of earlier collectives
        with suppress(RuntimeError):  # a rank that is through may close its connections first
            self.barrier()
        # DDP must go before the group does, or it waits for gloo's threads while holding the lock that they need.
        traceback.clear_frames(trace)
        gc.collect()

    def catch_stop_signals(self) -> None:
        """From here on, a signal asks all ranks to save and stop."""

        def wish_to_stop(number: int, frame: Any) -> None:
            self.watchdog.stop = True
            if number == signal.SIGINT:  # a second Ctrl-C quits at once, as whichever signal the launcher sends
                for caught in REPLACED_HANDLERS:
                    signal.signal(caught, signal.SIG_DFL)

        if threading.current_thread() is not threading.main_thread():
            return
        for number in STOP_SIGNALS:
            is_under_nohup = number.name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN
            if not is_under_nohup:
                REPLACED_HANDLERS[number] = signal.signal(number, wish_to_stop)
        self.cleanup.callback(restore_signal_handlers)

    def say(self, text: str) -> None:
        if self.rank == 0:
            say(text)

    def barrier(self) -> None:
        if self.size > 1:
            with self.waiting():
                # The handle is kept: a gloo thread that frees one needs the interpreter lock, and can block the exit.
                self.barriers.append(dist.all_reduce(torch.zeros(1), async_op=True))
                self.barriers[-1].wait()

    def share(self, value: Any, source: int = 0) -> Any:
        """One rank's value, on every rank."""
        if self.size == 1:
            return value
        with self.waiting():
            return broadcast_value(value, source, partial(self.watchdog.beat, self.watchdog.doing))

    def gather(self, value: Any) -> list[Any]:
        """On rank 0, every rank's value; elsewhere, nothing."""
        with self.waiting():
            if self.rank:
                send_value(value, partial(dist.send, dst=0))
                return []
            return [value, *(receive_value(partial(dist.recv, src=rank)) for rank in range(1, self.size))]

    def all_gather(self, value: Any) -> list[Any]:
        return list(self.share(self.gather(value)))

    def waiting(self) -> Any:
        return self.watchdog.timing("waiting for the other ranks")


def restore_signal_handlers() -> None:
    while REPLACED_HANDLERS:
        signal.signal(*REPLACED_HANDLERS.popitem())


if hasattr(os, "register_at_fork"):  # a child, such as a Pool's, must end on SIGTERM as its owner expects
    os.register_at_fork(after_in_child=restore_signal_handlers)


@contextmanager
def variables(changes: dict[str, Any]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def alone() -> Iterator[None]:
    """Hide the other ranks from libraries that would wait for them (torchmetrics) or split data again (webdataset)."""
    group, dist.group.WORLD = dist.group.WORLD, None
    try:
        with variables({"RANK": "0", "WORLD_SIZE": "1"} if "RANK" in os.environ else {}):
            yield
    finally:
        dist.group.WORLD = group
