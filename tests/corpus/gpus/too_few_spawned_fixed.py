"""python too_few_spawned_fixed.py

With the fix that smoke prints.
"""

import torch
import torch.distributed as dist

WORLD_SIZE = 2


def worker(i):
    dist.init_process_group("nccl", "tcp://localhost:23456", world_size=WORLD_SIZE, rank=i)
    torch.cuda.set_device(i)
    torch.manual_seed(i)
    m = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).cuda(), [i])
    o = torch.optim.SGD(m.parameters(), 0.1)
    for _ in range(3):
        o.zero_grad()
        m(torch.randn(3, 2).cuda()).norm().backward()
        o.step()


if __name__ == "__main__":
    torch.multiprocessing.spawn(worker, nprocs=2)
