"""A script that takes two pieces from train.py, which lies beside it.

torchrun --standalone --nproc-per-node 2 pieces.py
"""

import torch
from torch.nn.parallel import DistributedDataParallel

from train import distributed, warm_up


def main(device: torch.device) -> None:
    model = torch.nn.LazyLinear(2).to(device)
    warm_up(model, model, [torch.randn(4, 3, device=device)])  # DDP refuses a layer that is still lazy
    ddp = DistributedDataParallel(model)
    print(f"rank {torch.distributed.get_rank()} on {device}: {ddp.module}")


with distributed() as device:  # under torchrun, srun, mpirun, or no launcher
    main(device)
