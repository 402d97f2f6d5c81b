"""torchrun --nnodes=2 --nproc_per_node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 much_of_cuda.py

A right script that uses much of torch.cuda, and asserts what it would find on GPUs.
In the suite.
"""

import copy
import io
import os
import pickle

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

assert torch.cuda.is_available() and dist.is_nccl_available()
local_rank = int(os.environ["LOCAL_RANK"])
device = torch.device(local_rank)
assert isinstance(device, torch.device) and pickle.loads(pickle.dumps(device)) == torch.device("cuda", local_rank)
torch.cuda.set_device(device)
assert torch.cuda.current_device() == local_rank
dist.init_process_group("nccl", device_id=device)
rank, size = dist.get_rank(), dist.get_world_size()
everyone = dist.new_group(list(range(size)), backend="nccl")
torch.backends.cudnn.benchmark = True
torch.backends.cuda.matmul.allow_tf32 = True
print(torch.cuda.get_device_name(), torch.cuda.get_device_properties(device).total_memory, torch.version.cuda)

torch.manual_seed(0)
data = TensorDataset(torch.randn(48, 3, 4), torch.randint(2, (48,)))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=6, sampler=sampler, pin_memory=True)

torch.cuda.manual_seed(100 + rank)
noises = [torch.empty(1, device="cuda") for _ in range(size)]
dist.all_gather(noises, torch.rand(1, device="cuda"), group=everyone)
assert noises[0] != noises[1]
with torch.random.fork_rng([device]):
    torch.rand(2, device=device, generator=torch.Generator(device=device).manual_seed(1))

# SyncBatchNorm gives each rank its part of what BatchNorm gives for the whole batch.
whole = torch.randn(5, 3, 4).cuda().requires_grad_()
mine = slice(0, 2) if rank == 0 else slice(2, 5)
part = whole.detach()[mine].requires_grad_()
plain, synced = nn.BatchNorm1d(3).cuda(), nn.SyncBatchNorm(3).cuda()
plain(whole).sin().sum().backward()
synced(part).sin().sum().backward()
torch.testing.assert_close(part.grad, whole.grad[mine])
torch.testing.assert_close(synced.state_dict(), plain.state_dict())


@getattr(torch.jit, "script", lambda function: function)
def shift(x):
    return x + torch.zeros(1, device=x.device)


with torch.device("meta"):
    assert torch.ones(1).is_meta
with torch.device("cuda"):
    model = nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(16, 2, device=local_rank))
model = nn.SyncBatchNorm.convert_sync_batchnorm(model).to(local_rank)
file = io.BytesIO()
torch.save(copy.deepcopy(model).state_dict(), file)
model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location=device))
model = torch.compile(nn.parallel.DistributedDataParallel(model, [local_rank], local_rank))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scaler = torch.cuda.amp.GradScaler()
stream = torch.cuda.Stream()
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

for epoch in range(2):
    sampler.set_epoch(epoch)
    start.record()
    for x, y in loader:
        with torch.cuda.stream(stream):
            x, y = x.pin_memory().cuda(non_blocking=True), y.to(device).type(torch.cuda.LongTensor)
        torch.cuda.current_stream().wait_stream(stream)
        assert x.is_cuda
        with torch.cuda.amp.autocast():
            loss = nn.functional.cross_entropy(model(shift(x).half()), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.state_dict()["scale"] == 2**16
    end.record()
    torch.cuda.synchronize()
    loss = loss.detach()
    losses = torch.zeros(size, 1, device=device)
    dist.all_gather_into_tensor(losses, loss.reshape(1))
    dist.all_reduce(loss, op=dist.ReduceOp.AVG)
    torch.testing.assert_close(loss, losses.mean())
    dist.barrier(device_ids=[local_rank])
    print(loss.item(), start.elapsed_time(end), torch.cuda.max_memory_allocated(), model._orig_mod.module.training)
dist.destroy_process_group()
