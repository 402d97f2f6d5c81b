"""python right_saves_and_reloads.py

In the suite.
"""

import glob
import os
import shutil

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def run(rank, size):
    os.makedirs("out/logs", exist_ok=True)
    dist.init_process_group("nccl", init_method="file://" + os.path.abspath("out/sync"), rank=rank, world_size=size)
    torch.cuda.set_device(rank)
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).cuda(), device_ids=[rank])
    sgd = torch.optim.SGD(model.parameters(), 0.05)
    for it in range(6):
        x = torch.rand(16, 3).cuda()
        loss = (model(x) - x.sum(1, keepdim=True)).abs().mean()
        sgd.zero_grad()
        loss.backward()
        sgd.step()
        with open(f"out/logs/rank{rank}.txt", "a") as log:
            print(it, loss.item(), file=log)
        if rank == 0:
            torch.save(model.module.state_dict(), f"out/it{it}.pth")
            shutil.copyfile(f"out/it{it}.pth", "out/best.pth")
            for old in sorted(glob.glob("out/it*.pth"))[:-2]:
                os.remove(old)
    dist.barrier()
    assert sorted(glob.glob("out/it*.pth")) == ["out/it4.pth", "out/it5.pth"]
    model.module.load_state_dict(torch.load("out/best.pth", map_location=f"cuda:{rank}"))
    dist.destroy_process_group()


if __name__ == "__main__":
    shutil.rmtree("out", ignore_errors=True)
    mp.spawn(run, args=(2,), nprocs=2)
