"""torchrun --nproc_per_node=2 gathers_unequal_predictions.py

The validation set is split without padding, and the predictions are gathered as tensors.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import all_gather
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
model = DDP(nn.Linear(4, 1).cuda(), device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
inputs, targets = torch.randn(64, 4), torch.randn(64, 1)
for x, y in zip(inputs[rank::world].split(8), targets[rank::world].split(8), strict=True):
    optimizer.zero_grad()
    F.mse_loss(model(x.cuda()), y.cuda()).backward()
    optimizer.step()
with torch.no_grad():
    predictions = model(torch.randn(21, 4)[rank::world].cuda())
parts = [torch.empty_like(predictions) for _ in range(world)]
all_gather(parts, predictions)  # FAIL: different shapes
