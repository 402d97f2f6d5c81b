"""python validates_through_the_wrapper.py

Rank 0 validates a model with BatchNorm through DDP.
"""

import socket

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Trainer:
    def __init__(self, gpu):
        self.gpu = gpu
        layers = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Linear(12, 3))
        self.model = DDP(layers.to(gpu), device_ids=[gpu])
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        data = TensorDataset(torch.randn(96, 6), torch.randint(3, (96,)))
        self.loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))

    @torch.no_grad()
    def validate(self):
        self.model.eval()
        scores = self.model(torch.randn(10, 6).to(self.gpu))  # FAIL: evaluate through the DDP wrapper
        self.model.train()
        return scores.mean()

    def fit(self):
        for epoch in range(20):
            self.loader.sampler.set_epoch(epoch)
            for x, y in self.loader:
                self.optimizer.zero_grad()
                F.cross_entropy(self.model(x.to(self.gpu)), y.to(self.gpu)).backward()
                self.optimizer.step()
            if self.gpu == 0:
                print(self.validate())
            dist.barrier()


def worker(gpu, world_size, port):
    dist.init_process_group("nccl", init_method=f"tcp://127.0.0.1:{port}", rank=gpu, world_size=world_size)
    torch.cuda.set_device(gpu)
    torch.manual_seed(1)
    Trainer(gpu).fit()
    dist.destroy_process_group()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    mp.spawn(worker, args=(2, port), nprocs=2)
