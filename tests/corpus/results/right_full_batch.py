"""torchrun --nproc_per_node=2 right_full_batch.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch_geometric.nn import GCN

dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
torch.manual_seed(0)
x, y, edges = torch.randn(40, 5).cuda(), torch.randint(3, (40,)).cuda(), torch.randint(40, (2, 90)).cuda()
model = DDP(GCN(5, 8, 2, 3, dropout=0.5).cuda(), device_ids=[rank])
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(10):
    optimizer.zero_grad()
    out = model(x, edges)  # note: full-batch
    nn.functional.cross_entropy(out[:30], y[:30]).backward()
    optimizer.step()
