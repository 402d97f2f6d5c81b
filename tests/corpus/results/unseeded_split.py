"""torchrun --nproc_per_node=2 unseeded_split.py

In the suite.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split


class Trainer:
    def __init__(self, gpu):
        self.gpu = gpu
        table = torch.arange(4000.0).reshape(1000, 4).sin()
        everything = TensorDataset(table, table.sum(1, keepdim=True))
        self.train, self.val = random_split(everything, [800, 200])  # FAIL: split the data differently
        self.loader = DataLoader(self.train, batch_size=32, sampler=DistributedSampler(self.train))
        self.model = DDP(nn.Linear(4, 1).to(gpu), device_ids=[gpu])
        self.opt = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def epoch(self, number):
        self.loader.sampler.set_epoch(number)
        for x, y in self.loader:
            out = self.model.module(x.to(self.gpu))  # FAIL: bypasses the DDP wrapper
            self.opt.zero_grad()
            (out - y.to(self.gpu)).square().mean().backward()
            self.opt.step()


dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
trainer = Trainer(rank)
for number in range(3):
    trainer.epoch(number)
