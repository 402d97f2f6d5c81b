"""torchrun --nproc_per_node=2 right_stream.py"""

import os
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset


class Words(IterableDataset):
    def __iter__(self):
        words = list(range(64))
        random.shuffle(words)  # alike on all ranks, so that their parts do not overlap
        return iter(words[rank :: dist.get_world_size()])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.middle = nn.Embedding(64, 4), getattr(torch.jit, "script", nn.Sequential)(nn.Linear(4, 4))
        self.head = nn.Linear(4, 2)
        nn.init.zeros_(self.head.weight)

    def forward(self, words):
        return checkpoint(self.head, self.middle(self.table(words)), use_reentrant=True)


dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
random.seed(0)
teacher = nn.Embedding(64, 2).cuda().eval()
student = DDP(Net().cuda(), device_ids=[rank])
optimizer = torch.optim.AdamW(student.parameters())
for _ in range(3):
    for words in DataLoader(Words(), batch_size=8):
        with torch.no_grad():
            target = teacher(words.cuda())

        def closure(words=words, target=target):
            optimizer.zero_grad()
            nn.functional.mse_loss(student(words.cuda()), target).backward()

        optimizer.step(closure)
