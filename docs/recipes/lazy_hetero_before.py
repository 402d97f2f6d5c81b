"""Before: a lazy heterogeneous GNN that DDP refuses. Two more faults hide behind that one."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch_geometric.nn import GATConv, HeteroConv, Linear, SAGEConv, global_mean_pool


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
        return self.head(global_mean_pool(tokens, batch.batch))  # fault 3: there is no such attribute


if __name__ == "__main__":
    dist.init_process_group("gloo")
    nn.parallel.DistributedDataParallel(Model())  # fault 1: its parameters have no shapes yet
