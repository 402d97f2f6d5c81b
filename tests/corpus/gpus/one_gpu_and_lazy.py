"""torchrun --nproc_per_node=2 one_gpu_and_lazy.py

No set_device, so every rank's model goes to GPU 0. It also has one of torch's lazy layers.
In the suite.
"""

import os

import torch
from torch import nn

torch.distributed.init_process_group()
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(int(os.environ["RANK"]))
batches = [(torch.randn(4, 5), torch.randn(4, 1)) for _ in range(4)]
model = nn.Sequential(nn.LazyLinear(6), nn.Tanh(), nn.Linear(6, 1))
model.to(device)  # FAIL: both train on GPU 0
ddp = nn.parallel.DistributedDataParallel(model)  # FAIL: lazy layer reaches DDP
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
for inputs, targets in batches:
    inputs, targets = inputs.to(device), targets.to(device)
    optimizer.zero_grad()
    nn.functional.mse_loss(ddp(inputs), targets).backward()
    optimizer.step()
