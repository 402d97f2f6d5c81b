"""torchrun --nproc_per_node=2 right_long_epochs.py

A million samples, accumulation, a last-batch branch, and a loader that only rank 0 runs.
In the suite.
"""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Points(Dataset):
    def __init__(self, size, offset=0):
        self.size, self.offset = size, offset

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        x = torch.sin(torch.arange(1, 9) * float(i + self.offset))
        return x, int(x.sum() > 0)


dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2)).cuda()
net = nn.parallel.DistributedDataParallel(net, device_ids=[rank])
opt = torch.optim.SGD(net.parameters(), lr=0.1)
train = Points(1_000_000)
sampler = DistributedSampler(train)
loader = DataLoader(train, 32, sampler=sampler)

for epoch in range(90_000):
    sampler.set_epoch(epoch)
    net.train()
    for i, (x, y) in enumerate(loader):
        is_last = i == len(loader) - 1
        update = (i + 1) % 8 == 0 or is_last
        with contextlib.nullcontext() if update else net.no_sync():
            loss = nn.functional.cross_entropy(net(x.cuda()), y.cuda())
            loss.backward()
        if update:
            opt.step()
            opt.zero_grad()
        if is_last:
            last_loss = loss.detach()
    dist.all_reduce(last_loss)
    if rank == 0:
        net.eval()
        with torch.no_grad():
            val = DataLoader(Points(50_000, 2_000_000), 32)
            print(sum((net.module(x.cuda()).argmax(1) == y.cuda()).sum() for x, y in val))
        dist.barrier()
    else:
        dist.barrier()
dist.destroy_process_group()
