"""torchrun --nproc_per_node=2 stream_of_unequal_files.py

A stream is split by file, and five files do not divide by two.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset


class Files(IterableDataset):
    def __iter__(self):
        for file in range(rank, 5, world):
            generator = torch.Generator().manual_seed(file)
            for _ in range(200):
                yield torch.randn(4, generator=generator), torch.randn(1, generator=generator)


dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
model = DDP(nn.Linear(4, 1).cuda(), device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
batches = DataLoader(Files(), batch_size=8)
for _epoch in range(1000):
    for x, y in batches:  # FAIL: 75 on rank 0, 50 on rank 1
        optimizer.zero_grad()
        F.mse_loss(model(x.cuda()), y.cuda()).backward()
        optimizer.step()
