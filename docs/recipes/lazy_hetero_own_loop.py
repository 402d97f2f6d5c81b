"""The same script, fixed. It keeps its own loop, and takes three pieces from train.py, which lies beside it.

torchrun --standalone --nproc-per-node 2 lazy_hetero_own_loop.py
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torch_geometric.data import HeteroData
from torch_geometric.nn import GATConv, HeteroConv, Linear, SAGEConv, global_mean_pool

from train import GraphCollate, distributed, warm_up


def make_graph(has_tag: bool) -> HeteroData:
    graph = HeteroData(y=torch.tensor([int(has_tag)]))
    graph["token"].x = torch.randn(4, 3)
    graph["token", "next", "token"].edge_index = torch.tensor([[0, 1, 2], [1, 2, 3]])
    if has_tag:
        graph["tag"].x = torch.ones(1, 2)
        graph["tag", "on", "token"].edge_index = torch.tensor([[0, 0], [1, 2]])
        graph["token", "has", "tag"].edge_index = torch.tensor([[1, 2], [0, 0]])
    return graph


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = HeteroConv(
            {
                ("token", "next", "token"): SAGEConv(-1, 16),
                ("tag", "on", "token"): GATConv((-1, -1), 16, add_self_loops=False),
                ("token", "has", "tag"): SAGEConv((-1, -1), 16),
            }
        )
        self.head = Linear(-1, 2)

    def forward(self, batch: Any) -> Tensor:
        tokens = self.conv(batch.x_dict, batch.edge_index_dict)["token"].relu()
        return self.head(global_mean_pool(tokens, batch["token"].batch))


def main(device: torch.device) -> None:
    torch.manual_seed(0)
    graphs: Any = [make_graph(number % 3 == 1) for number in range(600)]
    collate = GraphCollate(graphs)  # every batch gets every type
    sampler: DistributedSampler[int] = DistributedSampler(graphs)
    loader = DataLoader(graphs, batch_size=20, sampler=sampler, collate_fn=collate)
    model = Model().to(device)
    warm_up(model, lambda batch: model(batch.to(device)), loader)  # before DDP and the optimizer, which need shapes
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.5)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            batch = batch.to(device)
            nn.functional.cross_entropy(ddp(batch), batch.y).backward()
            optimizer.step()
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), "weights.pt")


if __name__ == "__main__":
    with distributed() as device:  # under any launcher or none, with this rank's GPU if there is one
        main(device)
