"""torchrun --nproc_per_node=2 right_local_sgd.py"""

import os

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
torch.manual_seed(0)
net = nn.Linear(4, 1).cuda()
opt = torch.optim.SGD(net.parameters(), lr=0.05)
for step in range(1, 15):
    batch = torch.randn(16, 4).cuda().chunk(dist.get_world_size())[rank]
    opt.zero_grad()
    (net(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
    opt.step()
    if step % 5 == 0:
        for p in net.parameters():
            dist.all_reduce(p.data)
            p.data /= dist.get_world_size()
