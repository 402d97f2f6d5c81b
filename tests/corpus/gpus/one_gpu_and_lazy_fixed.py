"""torchrun --nproc_per_node=2 one_gpu_and_lazy_fixed.py

With the fixes that smoke prints.
"""

import os

import torch
from torch import nn

torch.distributed.init_process_group()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.manual_seed(int(os.environ["RANK"]))
batches = [(torch.randn(4, 5), torch.randn(4, 1)) for _ in range(4)]
model = nn.Sequential(nn.LazyLinear(6), nn.Tanh(), nn.Linear(6, 1))
model.to(device)
with torch.no_grad():
    for inputs, targets in batches:
        inputs, targets = (inputs.to(device), targets.to(device))
        model(inputs)
        if not any(map(torch.nn.parameter.is_lazy, model.parameters())):
            break
ddp = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
for inputs, targets in batches:
    inputs, targets = inputs.to(device), targets.to(device)
    optimizer.zero_grad()
    nn.functional.mse_loss(ddp(inputs), targets).backward()
    optimizer.step()
