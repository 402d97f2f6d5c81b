"""torchrun --nproc_per_node=2 rare_relation.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DistributedSampler
from torch_geometric.data import HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.nn import SAGEConv, global_mean_pool


def molecule(number):
    graph = HeteroData(y=torch.tensor([number % 2]))
    graph["atom"].x = torch.randn(4, 3)
    graph["atom", "bond", "atom"].edge_index = torch.randint(4, (2, 5))
    if number == 901:
        graph["metal"].x = torch.randn(1, 3)
        graph["metal", "binds", "atom"].edge_index = torch.tensor([[0], [2]])
    return graph


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = SAGEConv(3, 2)

    def forward(self, batch):
        return global_mean_pool(self.conv(batch["atom"].x, batch["bond"].edge_index), batch["atom"].batch)


dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
torch.manual_seed(0)
molecules = [molecule(number) for number in range(1000)]
sampler = DistributedSampler(molecules, shuffle=False)
loader = DataLoader(molecules, batch_size=4, sampler=sampler)  # FAIL: lost a type
model = DDP(Net().cuda(), device_ids=[rank])
optimizer = torch.optim.Adam(model.parameters())
for _ in range(2):
    for batch in loader:
        batch = batch.to(rank)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), batch.y).backward()
        optimizer.step()
