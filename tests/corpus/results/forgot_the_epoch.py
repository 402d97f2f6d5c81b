"""torchrun --nproc_per_node=2 forgot_the_epoch.py

In the suite.
"""

import os

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset


class Noisy(Dataset):
    def __init__(self):
        self.x = torch.randn(96, 6)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i] + np.random.normal(0, 0.1), int(self.x[i, 0] > 0)


dist.init_process_group("nccl")
gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
torch.manual_seed(0)
train_set, val_set = Noisy(), TensorDataset(torch.randn(21, 6), torch.randint(2, (21,)))
net = DDP(torch.nn.Linear(6, 2).cuda(), device_ids=[gpu])
opt = torch.optim.SGD(net.parameters(), 0.1)
train_sampler = DistributedSampler(train_set)
train_dl = DataLoader(train_set, 8, sampler=train_sampler, num_workers=1)  # FAIL: same random numbers
val_sampler = DistributedSampler(val_set, shuffle=False)  # note: repeats 1 of
val_dl = DataLoader(val_set, 8, sampler=val_sampler)

for ep in range(3):
    net.train()
    for x, y in train_dl:  # FAIL: same order
        opt.zero_grad()
        F.cross_entropy(net(x.cuda()), y.cuda()).backward()
        opt.step()
    net.eval()
    right = 0
    with torch.no_grad():
        for x, y in val_dl:  # note: only its own part
            right += (net(x.cuda()).argmax(1) == y.cuda()).sum().item()
    if gpu == 0:
        print(ep, right / len(val_sampler))
        torch.save({"model": net.state_dict(), "epoch": ep}, "last.pt")  # note: module.
dist.destroy_process_group()
