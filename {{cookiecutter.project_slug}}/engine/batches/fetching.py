"""Fetching a micro-batch, in this process or in a loader worker. Its draws depend on neither."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from engine.base.errors import explain, listed
from engine.base.seeds import reseed
from engine.base.walk import named_leaves
from engine.batches.sampler import MicroBatch
from engine.batches.splits import Split
from engine.launch.processes import shareable_tensors, start_worker
from engine.launch.world import World


@dataclass
class Fetcher(Dataset[MicroBatch]):
    split: Split
    seed: int

    def __getitem__(self, micro: MicroBatch) -> MicroBatch:
        if self.split.draws:
            reseed(self.seed, "fetch", micro.step, micro.number)
        try:
            return replace(micro, batch=self.split.fetch(list(micro.samples)))
        except Exception as error:  # it is raised when its step comes, so that the steps before it are kept
            culprits = listed([sample for sample in micro.samples if self.is_unreadable(sample)] or micro.samples)
            return replace(micro, error=f"{explain(error)}\nThat was in reading {self.split.name} sample {culprits}.")

    def is_unreadable(self, index: int) -> bool:
        try:
            self.split.samples([index])
        except Exception:
            return True
        return False


def for_transport(value: Any) -> Any:
    """Each tensor from a worker takes an open file. So many that they would pass the limit go as one copy instead."""
    if get_worker_info() and sum(isinstance(leaf, Tensor) for _, leaf in named_leaves(value)) > shareable_tensors():
        return pickle.dumps(value)
    return value


class WorkerLoader(DataLoader[Any]):
    """A DataLoader whose dataset gives whole batches."""

    def __init__(self, dataset: Any, workers: int, world: World, **arguments: Any) -> None:
        pins = world.device.type not in ("cpu", "mps")
        arguments |= {"num_workers": workers, "pin_memory": pins, "worker_init_fn": start_worker}
        super().__init__(dataset, batch_size=None, collate_fn=for_transport, **arguments)
        self.world, self.has_said_so = world, False

    def unpacked(self, value: Any) -> Any:
        if not isinstance(value, bytes):
            return value
        if not self.has_said_so:
            self.world.say("Batches hold too many tensors for the open-file limit (`ulimit -n`), so workers copy them.")
            self.has_said_so = True
        return pickle.loads(value)  # from this process's own worker
