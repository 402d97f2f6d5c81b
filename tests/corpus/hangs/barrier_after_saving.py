"""torchrun --nproc_per_node=3 barrier_after_saving.py

Three ranks, and a barrier that only the saving rank reaches, at the very end.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import barrier
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
net = DDP(nn.Linear(3, 3).cuda(), device_ids=[rank])
sgd = torch.optim.SGD(net.parameters(), lr=0.01)
torch.manual_seed(rank)
for _ in range(10):
    sgd.zero_grad()
    net(torch.randn(4, 3, device="cuda")).square().mean().backward()
    sgd.step()
if rank == 0:
    torch.save(net.module.state_dict(), "final.pt")
    barrier()  # FAIL: ended without it
dist.destroy_process_group()
