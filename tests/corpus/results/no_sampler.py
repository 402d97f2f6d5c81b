"""python no_sampler.py"""

import os
import socket

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def worker(rank, world):
    dist.init_process_group("nccl", rank=rank, world_size=world)
    torch.cuda.set_device(rank)
    torch.manual_seed(1234)
    data = TensorDataset(torch.randn(70, 5), torch.randn(70, 1))
    batches = DataLoader(data, batch_size=10, shuffle=True)  # FAIL: same batches
    net = nn.Sequential(nn.Dropout(0.1), nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 1)).cuda(rank)
    net = nn.parallel.DistributedDataParallel(net, device_ids=[rank])
    opt = torch.optim.Adam(net.parameters())
    scaler = torch.amp.GradScaler("cuda", init_scale=16)
    for epoch in range(3):
        for x, y in batches:
            opt.zero_grad()
            with torch.autocast("cuda", dtype=torch.float16):
                loss = nn.functional.mse_loss(net(x.cuda(rank)).float(), y.cuda(rank))
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
        print(epoch, loss.item())
    dist.destroy_process_group()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
    mp.spawn(worker, args=(torch.cuda.device_count(),), nprocs=torch.cuda.device_count())
