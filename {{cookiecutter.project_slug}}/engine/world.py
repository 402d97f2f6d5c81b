"""The world: this process among the others, from joining to leaving."""

from __future__ import annotations

import atexit
import faulthandler
import io
import os
import pickle
import re
import signal
import socket
import sys
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn

from engine.devices import Member, choose_device, obstacle, probe_hardware, tune_process
from engine.errors import Stopped, UserError, cure_for, explain, say
from engine.rendezvous import Place, gloo_interface, open_store, read_place, roll_call, store_client
from engine.watchdog import PEER_LOST, Watchdog, kill_workers

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]
STOPPED_STATUS = 75  # the conventional "try again later"


class World:
    """As a context manager, it turns a failure on any rank into one message and a non-zero exit of all."""

    def __init__(self) -> None:
        self.place, self.started, self.cleanup = Place(), time.monotonic(), ExitStack()
        self.rank, self.size, self.connected = 0, 1, False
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
        self.watchdog = watchdog = Watchdog(self.rank, self.size, timeout)
        self.cleanup.callback(watchdog.closed.set)
        me = Member(self.rank, self.size, socket.gethostname(), pid=os.getpid(), local_rank=self.place.local_rank)
        if device != "cpu":
            probe_hardware(me)
        members = [me]
        if self.place.address:
            store = open_store(self.place, me, timeout, watchdog.beat)
            attempt, members = roll_call(store, self.place, me, timeout, watchdog.beat)
            self.job, self.restarted = store.compare_set("job", "", self.job).decode(), self.restarted or attempt > 1
            own_client = dist.PrefixStore(f"watchdog{attempt}", store_client(self.place, timeout))
            watchdog.connect(own_client, (self.place.address, self.place.port))
            self.store, self.connected = dist.PrefixStore(f"group{attempt}", store), True
        self.device = choose_device(device, me, members)
        neighbours = [m.rank for m in members if (m.host, m.ip) == (me.host, me.ip)]
        self.first_on_host = neighbours[0] == self.rank
        self.uses_ddp = self.connected and (self.device.type == "cpu" or bool(me.backend))  # MPS has none
        tune_process(self.device, len(neighbours))
        backend = "gloo"
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device)
            backend = f"cpu:gloo,{self.device.type}:{me.backend}" if me.backend else backend
        if self.connected:
            watchdog.beat("connecting to the other ranks (check GLOO_SOCKET_IFNAME and firewalls)")
            if interface := gloo_interface(members):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            forever = timedelta(days=7)  # the watchdog decides: it can tell slow from stuck
            # Were torch.distributed.nn first imported after this, it would keep gloo's threads alive to abort the exit.
            dist.init_process_group(backend, store=self.store, rank=self.rank, world_size=self.size, timeout=forever)
            self.cleanup.callback(dist.destroy_process_group)
        fallback = f" ({obstacle(me)})" if device == "auto" and obstacle(me) else ""
        self.say(f"{self.size} rank(s) on {self.device.type}{f' over {backend}' * self.connected}{fallback}")

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        failed = error is not None and not isinstance(error, Stopped)
        if error and failed and self.connected:
            lost = isinstance(error, dist.DistNetworkError) or "gloo/transport" in str(error)
            message = f"{PEER_LOST}\n  ({str(error)[:200].splitlines()[0]})" if lost else explain(error)
            self.watchdog.fail(message, census=lost)
        if self.connected:
            self.barrier()  # still watched, since rank 0 may be slow to write its last file
            self.watchdog.hung_up.set()  # before rank 0 can leave, and take the store with it
            self.watchdog.listener.join()
            time.sleep(0.02)  # for gloo's threads to let go of earlier collectives
            self.barrier()
        self.cleanup.close()
        if isinstance(error, Stopped):
            self.say(str(error))
            raise SystemExit(STOPPED_STATUS)
        if failed and self.size > 1 and not isinstance(error, SystemExit):
            # All ranks hit the same error. Rank 0 lets the others see it too, then speaks; the launcher ends the rest.
            time.sleep(5 if (self.rank if self.place.local_rank is None else self.place.local_rank) else 0.6)
        if error and (isinstance(error, UserError) or cure_for(error)):
            raise SystemExit(f"error: {explain(error)}") from None

    def catch_stop_signals(self, hours: float | None) -> None:
        """From here on, a signal or the end of the time budget asks all ranks to save and stop."""

        def wish_to_stop(number: int = 0, frame: Any = None) -> None:
            self.watchdog.stop = True
            for each in STOP_SIGNALS if number == signal.SIGINT else []:
                signal.signal(each, signal.SIG_DFL)  # a second Ctrl-C quits at once

        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []:
            self.cleanup.callback(signal.signal, number, signal.signal(number, wish_to_stop))
        if hours is not None:
            timer = threading.Timer(min(self.started + hours * 3600 - time.monotonic(), 1e9), wish_to_stop)
            timer.start()
            self.cleanup.callback(timer.cancel)

    def say(self, text: str) -> None:
        if self.rank == 0:
            say(text)

    def barrier(self) -> None:
        if self.size > 1:
            # The handle is kept: a gloo thread that frees one needs the interpreter lock, and can deadlock the exit.
            self.barriers.append(dist.all_reduce(torch.zeros(1), async_op=True))
            self.barriers[-1].wait()

    def share(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        if self.size == 1:
            return value
        return transfer(lambda tensor: dist.broadcast(tensor, 0), value, sending=self.rank == 0)

    def gather(self, value: Any) -> list[Any]:
        """On rank 0, every rank's value; elsewhere, nothing."""
        if self.rank:
            transfer(lambda tensor: dist.send(tensor, 0), value, sending=True)
            return []
        return [value, *(transfer(lambda t, r=r: dist.recv(t, r), None, sending=False) for r in range(1, self.size))]


def encode(value: Any) -> memoryview:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getbuffer()


def decode(data: Any) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def reloaded(data: Any, what: str) -> Any:
    try:
        return decode(data)
    except pickle.UnpicklingError as error:
        found = " ".join(re.findall(r"GLOBAL (\S+)", str(error))[:1])
        raise UserError(f"A checkpoint cannot hold {found} in {what}. Use tensors, float() or .tolist().") from None


def transfer(move: Any, value: Any, sending: bool) -> Any:
    """Send or receive plain values and tensors. Torch's own object collectives would unpickle anything."""
    sent = encode(value) if sending else b""
    move(length := torch.tensor([len(sent)]))
    data = sent if sending else bytearray(int(length))
    move(torch.frombuffer(data, dtype=torch.uint8))
    return value if sending else decode(data)


def start_worker(worker: int) -> None:
    for number in STOP_SIGNALS:  # launchers signal loader workers too, but they must live until the step is saved
        signal.signal(number, signal.SIG_IGN)
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR2, all_threads=False)  # so that the watchdog can ask where it stands


@atexit.register
def end_workers() -> None:
    """Python's own clean-up sends workers SIGTERM, which ours ignore, and then waits for them."""
    if sys.platform != "win32":
        with suppress(ValueError):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch reports their death as an error
        kill_workers()
