"""torchrun --nproc_per_node=2 right_gan.py

Two wrappers, a gradient penalty, checkpointing, a copy for the moving average, and an endless stream with a worker.
"""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset


class Real(IterableDataset):
    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.seed)
        while True:
            yield torch.randn(4, generator=generator) + 2


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(3, 8), nn.Sequential(nn.Tanh(), nn.Linear(8, 4))

    def forward(self, z):
        return checkpoint(self.rest, self.first(z), use_reentrant=True)


def main():
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.cuda.set_device(rank)
    G = DDP(Generator().cuda(), device_ids=[rank], static_graph=True)
    D = DDP(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).cuda(), device_ids=[rank])
    average = copy.deepcopy(G)
    g_opt, d_opt = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
    torch.manual_seed(rank)
    batches = iter(DataLoader(Real(rank), batch_size=8, num_workers=1))
    for step in range(40):
        real = next(batches).cuda().requires_grad_()
        with torch.no_grad():
            fake = G.module(torch.randn(8, 3).cuda())
        D.requires_grad_(True)
        scores = D(torch.cat([real, fake]))
        (slope,) = torch.autograd.grad(scores[:8].sum(), real, create_graph=True)
        d_opt.zero_grad()
        (scores[8:].exp().mean() - scores[:8].mean() + slope.square().sum()).backward()
        d_opt.step()
        D.requires_grad_(False)
        g_opt.zero_grad()
        (-D(G(torch.randn(8, 3).cuda())).mean()).backward()
        g_opt.step()
        average.load_state_dict(G.state_dict())
        if rank == 0 and step % 10 == 0:
            torch.save(D, "critic.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
