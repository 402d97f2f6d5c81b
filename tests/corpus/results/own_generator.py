"""python own_generator.py"""

import os
import socket

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler


class Jittered:
    def __init__(self):
        self.points = np.linspace(0, 1, 192, dtype="float32").reshape(64, 3)
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.points[index] + self.rng.normal(size=3).astype("float32")


def run(gpu):
    dist.init_process_group("nccl", rank=gpu, world_size=2)
    torch.cuda.set_device(gpu)
    points = Jittered()
    loader = DataLoader(points, 8, sampler=DistributedSampler(points), num_workers=1)  # FAIL: self.rng
    net = torch.nn.Linear(3, 3).cuda()
    opt = torch.optim.SGD(net.parameters(), 0.1)  # FAIL: start from different weights
    for x in loader:
        opt.zero_grad()
        (net(x.cuda()) - x.cuda()).square().mean().backward()
        for p in net.parameters():
            dist.all_reduce(p.grad, dist.ReduceOp.AVG)
        opt.step()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
    torch.multiprocessing.spawn(run, nprocs=2)
