"""torchrun --nproc_per_node=2 files_from_a_set.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Scans(Dataset):
    def __init__(self):
        self.patients = list({f"patient_{n}" for n in range(50_000)})

    def __len__(self):
        return len(self.patients)

    def __getitem__(self, index):
        number = int(self.patients[index].split("_")[1])
        return torch.tensor([number / 1e5, number % 7]), number % 2


dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
scans = Scans()
sampler = DistributedSampler(scans)
loader = DataLoader(scans, batch_size=16, sampler=sampler)  # FAIL: different orders
model = DDP(nn.Linear(2, 2).cuda(), device_ids=[rank])
temperature = nn.Parameter(torch.ones((), device="cuda"))
optimizer = torch.optim.Adam([*model.parameters(), temperature])  # FAIL: outside the DDP wrapper
for epoch in range(90):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.cuda()) / temperature, y.cuda()).backward()
        optimizer.step()
