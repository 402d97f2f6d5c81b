"""torchrun --nproc_per_node=2 right_with_zero.py

In the suite.
"""

import contextlib
import os
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler, random_split


class Signals(Dataset):
    def __init__(self):
        self.x = torch.randn(120, 4)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i] * random.uniform(0.9, 1.1) + 0.01 * torch.randn(4), int(self.x[i, 0] > 0)


dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
torch.manual_seed(0)
train, val = random_split(Signals(), [96, 24])
model = DDP(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).cuda(), device_ids=[rank])
torch.manual_seed(1 + rank)
loader = DataLoader(train, 8, sampler=DistributedSampler(train), num_workers=1, persistent_workers=True)
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    model.train()
    for i, (x, y) in enumerate(loader):
        with contextlib.nullcontext() if i % 2 else model.no_sync():
            with torch.autocast("cuda", dtype=torch.bfloat16):
                loss = nn.functional.cross_entropy(model(x.cuda()), y.cuda())
            loss.backward()
        if i % 2:
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    print(sum((model.module(x.cuda()).argmax(1) == y.cuda()).sum() for x, y in DataLoader(val, 24)))
