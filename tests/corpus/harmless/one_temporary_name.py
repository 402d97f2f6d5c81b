"""python one_temporary_name.py"""

import csv
import os
import socket
from pathlib import Path

import torch
import torch.multiprocessing as mp
from torch import distributed, nn


class Trainer:
    def __init__(self, rank):
        self.rank = rank
        self.model = nn.parallel.DistributedDataParallel(nn.Linear(6, 3).to(rank), device_ids=[rank])
        self.optim = torch.optim.Adam(self.model.parameters())
        self.dir = Path("checkpoints")
        self.dir.mkdir(exist_ok=True)
        self.history = open(self.dir / "history.csv", "w", newline="")  # noqa: SIM115  # FAIL: write the same file

    def fit(self, steps):
        for step in range(steps):
            x = torch.randn(8, 6, device=self.rank)
            loss = nn.functional.cross_entropy(self.model(x), x[:, :3].argmax(1))
            self.optim.zero_grad()
            loss.backward()
            self.optim.step()
            csv.writer(self.history).writerow([step, loss.item()])

    def save(self):
        state = {"model": self.model.module.state_dict(), "optim": self.optim.state_dict()}
        torch.save(state, self.dir / "last.tmp")  # FAIL: write the same file
        distributed.barrier()
        if self.rank == 0:
            os.replace(self.dir / "last.tmp", self.dir / "last.pt")


def worker(rank, world, port):
    distributed.init_process_group("nccl", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world)
    torch.cuda.set_device(rank)
    torch.manual_seed(rank)
    trainer = Trainer(rank)
    trainer.fit(6)
    trainer.save()
    distributed.destroy_process_group()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    n = torch.cuda.device_count()
    mp.spawn(worker, (n, port), n)
