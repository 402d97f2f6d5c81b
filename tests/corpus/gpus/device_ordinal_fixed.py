"""--gpus 2 -- torchrun --nproc_per_node=2 device_ordinal_fixed.py

With the fix that smoke prints.
"""

import os

import torch
from torch import nn


class Trainer:
    def __init__(self):
        self.gpu = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(self.gpu)
        torch.distributed.init_process_group(backend="nccl")
        self.model = nn.parallel.DistributedDataParallel(nn.Linear(4, 3).cuda(), device_ids=[self.gpu])
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def fit(self):
        torch.manual_seed(self.gpu)
        for _ in range(4):
            loss = nn.functional.cross_entropy(self.model(torch.randn(5, 4).cuda()), torch.randint(3, (5,)).cuda())
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()


Trainer().fit()
