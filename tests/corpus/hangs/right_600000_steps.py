"""torchrun --nproc_per_node=2 right_600000_steps.py

No DataLoader, accumulation, and a subgroup that leaves rank 0 out.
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
last = dist.new_group([1])
model = DDP(nn.Linear(4, 1).cuda(), device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
torch.manual_seed(100 + rank)
for step in range(600_000):
    for micro in range(8):
        model.require_backward_grad_sync = micro == 7
        x = torch.randn(16, 4, device="cuda")
        loss = F.mse_loss(model(x), x.sum(1, keepdim=True)) / 8
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        work = dist.all_reduce(loss.detach(), async_op=True)
        if rank == 1:
            dist.all_reduce(torch.ones(3, device="cuda"), group=last)
        work.wait()
