"""torchrun --nproc_per_node=2 right_capped_epochs.py

Unequal shards, but every rank stops after 100 steps, which a short epoch never reaches.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __init__(self, first, count):
        self.first, self.count = first, count

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return torch.cos(torch.arange(1, 5) * float(self.first + i)), torch.tensor([i % 2.0])


dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
model = DDP(nn.Linear(4, 1).cuda(), device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
loader = DataLoader(Rows(rank * 1_000_000, 5000 + 700 * rank), batch_size=10, shuffle=True)
for _epoch in range(2):
    for i, (x, y) in enumerate(loader):
        if i == 100:
            break
        optimizer.zero_grad()
        F.mse_loss(model(x.cuda()), y.cuda()).backward()
        optimizer.step()
    dist.barrier()
dist.destroy_process_group()
