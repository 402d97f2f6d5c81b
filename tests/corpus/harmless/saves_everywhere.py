"""torchrun --nproc_per_node=2 saves_everywhere.py

In the suite.
"""

import json
import logging
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

config = {"lr": 0.1, "epochs": 2, "out": "exp/baseline"}
os.makedirs(config["out"], exist_ok=True)
with open(config["out"] + "/config.json", "w") as f:  # FAIL: write the same file
    json.dump(config, f)
logging.basicConfig(filename=config["out"] + "/train.log", level=logging.INFO)  # note: append to the same file

dist.init_process_group("nccl")
gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
torch.manual_seed(0)
data = TensorDataset(torch.randn(50, 4), torch.randn(50, 1))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler)
net = DDP(torch.nn.Linear(4, 1).cuda(), device_ids=[gpu])
opt = torch.optim.SGD(net.parameters(), lr=config["lr"])

for ep in range(config["epochs"]):
    sampler.set_epoch(ep)
    for x, y in loader:
        opt.zero_grad()
        (net(x.cuda()) - y.cuda()).pow(2).mean().backward()
        opt.step()
    logging.info("epoch %d done", ep)
    torch.save(net.module.state_dict(), f"{config['out']}/epoch{ep}.pt")  # FAIL: write the same file
dist.destroy_process_group()
