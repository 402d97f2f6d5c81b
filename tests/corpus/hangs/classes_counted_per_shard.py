"""torchrun --nproc_per_node=2 classes_counted_per_shard.py

The size of the last layer comes from the labels that this rank happens to have.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
labels = torch.tensor([0, 1, 2, 1, 0, 3])[rank::world]
classifier = nn.Linear(4, int(labels.max()) + 1).cuda()
classifier = DDP(classifier, device_ids=[rank])  # FAIL: different models
optimizer = torch.optim.SGD(classifier.parameters(), lr=0.1)
F.cross_entropy(classifier(torch.randn(3, 4).cuda()), labels.cuda()).backward()
optimizer.step()
