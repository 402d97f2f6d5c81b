"""torchrun --nproc_per_node=2 right_with_join.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
torch.manual_seed(rank)
model = DDP(nn.Linear(3, 1).cuda(), device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), 0.1)
shard = [torch.randn(4, 3).cuda() for _ in range(4 + 3 * rank)]
for _ in range(3):
    with model.join():
        for x in shard:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
