"""torchrun --nproc_per_node=3 never_wrapped.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
torch.manual_seed(0)
data = TensorDataset(torch.randn(100, 4), torch.randn(100, 2))
sampler = DistributedSampler(data, seed=42 + rank)  # FAIL: seed differs between ranks
loader = DataLoader(data, batch_size=8, sampler=sampler)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).cuda()
opt = torch.optim.SGD(net.parameters(), lr=0.05)  # FAIL: not wrapped in DDP
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        opt.zero_grad()
        nn.functional.l1_loss(net(x.cuda()), y.cuda()).backward()
        opt.step()
