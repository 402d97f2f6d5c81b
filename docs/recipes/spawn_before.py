"""Before: a script that starts its own processes. Under torchrun, each rank would start two more."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def worker(rank: int, size: int) -> None:
    dist.init_process_group("gloo", rank=rank, world_size=size)
    x = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(x, (x[:, 0] > x[:, 1]).long())
    layer = nn.Linear(4, 2, bias=False)
    nn.init.zeros_(layer.weight)
    model = nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    sampler: DistributedSampler[int] = DistributedSampler(dataset)
    for epoch in range(20):
        sampler.set_epoch(epoch)
        for inputs, labels in DataLoader(dataset, batch_size=128, sampler=sampler):  # 128 on each of two ranks
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    if rank == 0:
        torch.save(layer.state_dict(), "weights.pt")
    dist.barrier()
    os._exit(0)  # an ordinary exit can race with gloo's threads


if __name__ == "__main__":
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    torch.multiprocessing.spawn(worker, args=(2,), nprocs=2)
