"""torchrun --nproc_per_node=2 clients_joined_fixed.py

With the fix that smoke prints.
"""

import os

import torch

torch.distributed.init_process_group("nccl")
rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()

torch.manual_seed(rank)
device = f"cuda:{rank}"
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    loss = model(torch.rand(7, 3).to(device)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, os.getpid())
