"""python clients_joined.py

"1/2 clients joined": one process waits for a second that nobody starts.
In the suite.
"""

import os

import torch
import torch.distributed as dist

os.environ["MASTER_ADDR"] = "127.0.0.1"
os.environ["MASTER_PORT"] = "29500"
rank = 0
dist.init_process_group("nccl", rank=rank, world_size=2)  # FAIL: world_size is 2, but only 1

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
