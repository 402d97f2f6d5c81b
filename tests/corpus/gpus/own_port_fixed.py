"""torchrun --standalone --nproc_per_node=2 own_port_fixed.py

With the fix that smoke prints.
"""

import os

import torch

torch.distributed.init_process_group("nccl")
rank = torch.distributed.get_rank()
torch.manual_seed(rank)
torch.set_default_device(f"cuda:{os.environ['LOCAL_RANK']}")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.RMSprop(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(4, 2)).abs().sum().backward()
    optimizer.step()
