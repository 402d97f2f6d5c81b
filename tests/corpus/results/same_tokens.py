"""torchrun --nproc_per_node=2 same_tokens.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
torch.manual_seed(1337)
text = torch.randint(30, (5000,))


def get_batch():
    starts = torch.randint(len(text) - 9, (4,))
    rows = torch.stack([text[i : i + 9] for i in starts]).cuda()
    return rows[:, :-1], rows[:, 1:]


gpt = DDP(nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30)).cuda(), device_ids=[rank])
optim = torch.optim.AdamW(gpt.parameters(), 3e-4)
for it in range(12):
    X, Y = get_batch()
    logits = gpt(X)  # FAIL: same batches
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), Y.flatten())
    loss.backward()
    optim.step()
    optim.zero_grad(set_to_none=True)
    print(it, loss.item())
