"""torchrun --nproc_per_node=2 skips_empty_batches.py

A rank leaves out a batch with no labels, by itself.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
model = DDP(nn.Linear(4, 1).cuda(), device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
labels = torch.randn(80, 1)
labels[3] = torch.nan
data = TensorDataset(torch.randn(80, 4), labels)
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data, shuffle=False))
for _epoch in range(100_000):
    for x, y in loader:  # FAIL: unequal numbers of steps
        if y.isnan().any():
            continue
        optimizer.zero_grad()
        F.mse_loss(model(x.cuda()), y.cuda()).backward()
        optimizer.step()
