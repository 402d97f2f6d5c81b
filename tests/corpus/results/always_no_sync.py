"""torchrun --nproc_per_node=2 always_no_sync.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
torch.manual_seed(0)
data = TensorDataset(torch.randn(64, 4), torch.randn(64, 1))
torch.manual_seed(rank)
loader = DataLoader(data, batch_size=8, shuffle=True)  # note: whole dataset
ddp = DDP(nn.Linear(4, 1).cuda(), device_ids=[rank])
opt = torch.optim.SGD(ddp.parameters(), lr=0.05)
for _ in range(3):
    for i, (x, y) in enumerate(loader):
        with ddp.no_sync():
            loss = (ddp(x.cuda()) - y.cuda()).abs().mean()  # FAIL: no_sync
            loss.backward()
        if i % 2 == 1:
            opt.step()
            opt.zero_grad()
