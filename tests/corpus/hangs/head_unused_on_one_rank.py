"""python head_unused_on_one_rank.py

The second head runs only for batches that have its labels.
"""

import socket

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.kind, self.box = nn.Linear(4, 8), nn.Linear(8, 2), nn.Linear(8, 4)

    def forward(self, x, has_boxes):
        h = self.body(x).relu()
        loss = self.kind(h).square().mean()
        return loss + self.box(h).abs().mean() if has_boxes else loss


def worker(gpu, world_size, port):
    dist.init_process_group("nccl", init_method=f"tcp://127.0.0.1:{port}", rank=gpu, world_size=world_size)
    torch.cuda.set_device(gpu)
    torch.manual_seed(1)
    detector = DDP(TwoHeads().cuda(), device_ids=[gpu])
    optimizer = torch.optim.AdamW(detector.parameters())
    scaler = torch.amp.GradScaler("cuda")
    torch.manual_seed(gpu)
    for step in range(1000):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            loss = detector(torch.randn(8, 4).cuda(), has_boxes=step < 3 or gpu == 0)
        optimizer.zero_grad()
        scaler.scale(loss).backward()  # FAIL: unused on rank 1: box.weight, box.bias
        dist.all_reduce(loss.detach())
        scaler.step(optimizer)
        scaler.update()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    mp.spawn(worker, args=(2, port), nprocs=2)
