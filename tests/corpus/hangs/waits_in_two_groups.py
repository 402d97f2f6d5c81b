"""torchrun --nproc_per_node=2 waits_in_two_groups.py

Rank 1 waits in a group for logging, while rank 0 waits in the default one.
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
for_logs = dist.new_group(backend="gloo")
model = DDP(nn.Linear(4, 1).cuda(), device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
torch.manual_seed(rank)
for step in range(100):
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    optimizer.zero_grad()
    F.mse_loss(model(x.cuda()), y.cuda()).backward()
    optimizer.step()
    if step == 4 and rank == 0:
        dist.barrier()  # FAIL: different order
    dist.all_gather_object([None] * world, {"step": step}, group=for_logs)  # FAIL: different order
