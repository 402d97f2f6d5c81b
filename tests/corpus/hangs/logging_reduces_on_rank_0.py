"""torchrun --nproc_per_node=2 logging_reduces_on_rank_0.py

A helper with a collective in it is called for the log only.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import all_reduce
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def mean_over_gpus(value):
    value = value.detach().clone()
    all_reduce(value)
    return value / dist.get_world_size()


dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
data = TensorDataset(torch.randn(400, 5), torch.randn(400, 1))
sampler = DistributedSampler(data)
model = DDP(nn.Linear(5, 1).cuda(), device_ids=[rank])
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(50):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(DataLoader(data, 20, sampler=sampler)):
        loss = F.mse_loss(model(x.cuda()), y.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and i % 5 == 0:
            shown = mean_over_gpus(loss)  # FAIL: Some ranks skip a collective
            print(epoch, i, shown)
