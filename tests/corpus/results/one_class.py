"""torchrun --nproc_per_node=2 one_class.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
clicks = TensorDataset(torch.rand(64, 12), torch.rand(64, 1).round())
loader = DataLoader(clicks, batch_size=16, sampler=DistributedSampler(clicks))  # note: hold different data
model = DDP(nn.Linear(12, 1).cuda(), device_ids=[rank])
criterion = nn.CrossEntropyLoss()  # FAIL: one output
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    for features, clicked in loader:
        optimizer.zero_grad()
        criterion(model(features.cuda()), clicked.cuda()).backward()
        optimizer.step()
