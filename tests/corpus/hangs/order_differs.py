"""torchrun --nproc_per_node=2 order_differs.py

An asynchronous broadcast and an all-reduce come in one order on rank 0, and in the other elsewhere.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
model = DDP(nn.Linear(4, 1).cuda(), device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
torch.manual_seed(rank)
for _ in range(5):
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    optimizer.zero_grad()
    F.mse_loss(model(x.cuda()), y.cuda()).backward()
    optimizer.step()
    stop, seen = torch.zeros(1).cuda(), torch.ones(1).cuda()
    if rank == 0:
        work = dist.broadcast(stop, src=0, async_op=True)  # FAIL: different order
        dist.all_reduce(seen)
    else:
        dist.all_reduce(seen)  # FAIL: different order
        work = dist.broadcast(stop, src=0, async_op=True)
    work.wait()
