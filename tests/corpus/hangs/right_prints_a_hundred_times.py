"""torchrun --nproc_per_node=2 right_prints_a_hundred_times.py

It divides by a hundredth of the length, and accumulates over more batches than a short epoch has.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler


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
data = Rows(0, 100_000)
loader = DataLoader(data, batch_size=10, sampler=DistributedSampler(data))
for epoch in range(90):
    loader.sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader):
        loss = F.mse_loss(model(x.cuda()), y.cuda()) / 32
        loss.backward()
        if (i + 1) % 32 == 0:
            optimizer.step()
            optimizer.zero_grad()
        if i % (len(loader) // 100) == 0:
            print(loss.item())
