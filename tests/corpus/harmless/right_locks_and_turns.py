"""torchrun --nproc_per_node=2 right_locks_and_turns.py"""

import os
import tempfile

import numpy as np
import torch
import torch.distributed as dist
from filelock import FileLock
from torch.utils.tensorboard import SummaryWriter

dist.init_process_group(backend="nccl")
rank, world = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)

os.makedirs("cache", exist_ok=True)
with FileLock("cache/features.npy.lock"):
    np.save("cache/features.npy", np.random.default_rng(0).normal(size=(64, 5)).astype("float32"))
    features = torch.from_numpy(np.load("cache/features.npy"))[rank::world].to(device)

# each rank has a temporary file of its own, so the rename is safe
with tempfile.NamedTemporaryFile("w", dir="cache", delete=False) as tmp:
    tmp.write("v1")
os.replace(tmp.name, "cache/version")

board = SummaryWriter(f"tb/{rank}")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5, 1).to(device), device_ids=[device.index])
optimizer = torch.optim.AdamW(model.parameters())
for step, batch in enumerate(features.split(8)):
    loss = (model(batch) - batch[:, :1]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    board.add_scalar("loss", loss.item(), step)
board.close()

for turn in range(world):
    if turn == rank:
        with open("cache/finished", "w") as f:  # note: in turn
            f.write("yes")
    dist.barrier()
dist.destroy_process_group()
