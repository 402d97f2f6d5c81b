"""torchrun --nproc_per_node=2 labels_from_a_set.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
torch.manual_seed(0)
rows = [(torch.randn(3), f"species {n % 20}") for n in range(80)]
classes = list({name for _, name in rows})
samples = [(x, classes.index(name)) for x, name in rows]
loader = DataLoader(samples, 8, sampler=DistributedSampler(samples, shuffle=False))  # FAIL: different labels
model = DDP(nn.Linear(3, 20).cuda(), device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), 0.1)  # FAIL: learning rate differs
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
for epoch in range(4):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.cuda()), y.cuda()).backward()
        optimizer.step()
    if rank == 0:
        print("epoch", epoch)
        scheduler.step()
