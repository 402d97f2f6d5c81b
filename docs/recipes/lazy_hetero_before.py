"""Before: a script with a lazy heterogeneous GNN that DDP refuses. More faults hide behind that one.

torchrun --standalone --nproc-per-node 2 lazy_hetero_before.py
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torch_geometric.data import Batch, HeteroData
from torch_geometric.nn import GATConv, HeteroConv, Linear, SAGEConv, global_mean_pool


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
                ("tag", "on", "token"): GATConv((-1, -1), 16),  # fault 2: self-loops between two types
                ("token", "has", "tag"): SAGEConv((-1, -1), 16),
            }
        )
        self.head = Linear(-1, 2)

    def forward(self, batch: Any) -> Tensor:
        tokens = self.conv(batch.x_dict, batch.edge_index_dict)["token"].relu()
        return self.head(global_mean_pool(tokens, batch.batch))  # fault 3: each node type has its own


def main(device: torch.device) -> None:
    torch.manual_seed(0)
    graphs: Any = [make_graph(number % 3 == 1) for number in range(600)]
    collate = Batch.from_data_list  # fault 4: it takes a batch's types from its first graph
    sampler: DistributedSampler[int] = DistributedSampler(graphs)
    loader = DataLoader(graphs, batch_size=20, sampler=sampler, collate_fn=collate)
    model = Model().to(device)
    ddp = DistributedDataParallel(model)  # fault 1: no shapes yet. Fault 5: the loss never uses the tags' layer.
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
    dist.init_process_group("gloo")
    main(torch.device("cpu"))
