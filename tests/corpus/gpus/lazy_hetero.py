"""torchrun --nproc_per_node=2 lazy_hetero.py

A HeteroConv model with lazy layers, which DDP refuses.
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler
from torch_geometric.data import HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.nn import HeteroConv, Linear, SAGEConv, global_mean_pool

RELATIONS = [("atom", "bonds", "atom"), ("ring", "holds", "atom")]


def molecule():
    graph = HeteroData()
    graph["atom"].x, graph["ring"].x, graph.y = torch.randn(5, 4), torch.randn(2, 3), torch.randn(1)
    for relation in RELATIONS:
        graph[relation].edge_index = torch.randint(2, (2, 4))
    return graph


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = HeteroConv({relation: SAGEConv((-1, -1), 8) for relation in RELATIONS})
        self.head = Linear(-1, 1)

    def forward(self, x_dict, edge_index_dict, batch):
        return self.head(global_mean_pool(self.conv(x_dict, edge_index_dict)["atom"].relu(), batch))


def main():
    dist.init_process_group("nccl")
    gpu = int(os.environ["LOCAL_RANK"])
    torch.manual_seed(0)
    graphs = [molecule() for _ in range(16)]
    train_loader = DataLoader(graphs, batch_size=4, sampler=DistributedSampler(graphs))
    net = Net().to(gpu)
    net = DistributedDataParallel(net, device_ids=[gpu])  # FAIL: lazy layer reaches DDP
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    for epoch in range(3):
        train_loader.sampler.set_epoch(epoch)
        for data in train_loader:
            data = data.to(gpu)
            optimizer.zero_grad()
            out = net(data.x_dict, data.edge_index_dict, data["atom"].batch)
            torch.nn.functional.mse_loss(out.squeeze(1), data.y).backward()
            optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
