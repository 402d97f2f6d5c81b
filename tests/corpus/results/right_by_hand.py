"""torchrun --nproc_per_node=2 right_by_hand.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
world = dist.get_world_size()
torch.manual_seed(0)
x, y = torch.randn(96, 4), torch.randn(96, 1)
mine = TensorDataset(x[rank::world], y[rank::world])
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)).cuda()
opt = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
for _ in range(3):
    for inputs, targets in DataLoader(mine, batch_size=8, shuffle=True):
        opt.zero_grad()
        nn.functional.mse_loss(net(inputs.cuda()), targets.cuda()).backward()
        for p in net.parameters():
            dist.all_reduce(p.grad)
            p.grad /= world
        opt.step()
