"""The other ways to train a workload on the same ranks. Each saves as often and as safely as train.py."""

from __future__ import annotations

import math
import os
import time
from pathlib import Path
from typing import Any

import accelerate
import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torch_geometric.data import InMemoryDataset
from torch_geometric.loader import DataLoader as GraphLoader
from workloads import Workload, step

TUNED = {"gradient_as_bucket_view": True, "find_unused_parameters": False}


DEVICE = "cpu"  # speed.py may choose another type, for the two hand-written loops and the model alone


def own_device() -> torch.device:
    if DEVICE == "cpu":
        return torch.device("cpu")
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    return torch.device(DEVICE, int(os.environ["LOCAL_RANK"]))


def join() -> None:
    dist.init_process_group(dist.get_default_backend_for_device(own_device()))


def moved(batch: Any) -> Any:
    if DEVICE == "cpu":
        return batch
    parts = batch if isinstance(batch, list | tuple) else [batch]
    parts = [part.pin_memory().to(DEVICE, non_blocking=True) for part in parts]
    return parts if isinstance(batch, list | tuple) else parts[0]


def loader_for(workload: Workload, data: Any = None, **arguments: Any) -> Any:
    loader = DataLoader if workload.make_model else GraphLoader
    return loader(data or workload.padded, workload.batch_size // int(os.environ["WORLD_SIZE"]), **arguments)


def warm_model(workload: Workload) -> nn.Module:
    model = workload.model()
    with torch.no_grad():
        step(model, next(iter(loader_for(workload))))
    return model.to(own_device())


def fused_adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), weight_decay=0, fused=True)


def save(name: str, model: nn.Module, optimizer: Any) -> None:
    with open("draft.pt", "wb") as file:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
        file.flush()
        os.fsync(file.fileno())
    Path("draft.pt").replace(name)


class EpochSaver:
    """Rank 0 saves after an epoch, unless it saved in the last 30 seconds."""

    saved_at = -math.inf

    def __call__(self, model: nn.Module, optimizer: Any) -> None:
        if os.environ["RANK"] == "0" and time.monotonic() - self.saved_at > 30:
            save("last.pt", model, optimizer)
            self.saved_at = time.monotonic()


def ddp_loop(workload: Workload, model: Any, optimizer: Any, loader: Any, sampler: Any) -> None:
    end_epoch = EpochSaver()
    for epoch in range(workload.epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            step(model, moved(batch))["loss"].mean().backward()
            optimizer.step()
        end_epoch(model, optimizer)
    dist.barrier()


def pyg_recipe(workload: Workload) -> None:
    """As PyG's multi-GPU example: an InMemoryDataset, its DataLoader, and the defaults of DDP and the optimizer."""
    join()
    data = workload.padded
    if not workload.make_model:
        data = InMemoryDataset()
        data.data, data.slices = data.collate(workload.padded)
    sampler: Any = DistributedSampler(data)
    model = DistributedDataParallel(warm_model(workload))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    ddp_loop(workload, model, optimizer, loader_for(workload, data, sampler=sampler), sampler)


def tuned_ddp(workload: Workload, whole_batches: bool = False) -> None:
    """With `whole_batches`, tensors are indexed once a batch rather than once a sample, as train.py does."""
    join()
    sampler: Any = DistributedSampler(workload.padded)
    loader = loader_for(workload, sampler=sampler)
    if whole_batches:
        loader = DataLoader(workload.data, None, sampler=BatchSampler(sampler, loader.batch_size, drop_last=False))
    model = DistributedDataParallel(warm_model(workload), **TUNED)  # type: ignore[arg-type]
    ddp_loop(workload, model, fused_adamw(model), loader, sampler)


def with_lightning(workload: Workload) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.end_epoch = warm_model(workload), EpochSaver()

        def on_train_epoch_end(self) -> None:
            self.end_epoch(self.model, self.optimizers())

        def training_step(self, batch: Any) -> Any:
            return step(self.model, batch)["loss"].mean()

        def configure_optimizers(self) -> Any:
            return fused_adamw(self)

    strategy = DDPStrategy(cluster_environment=TorchElasticEnvironment(), **TUNED)  # type: ignore[arg-type]
    quiet: dict[str, Any] = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet["enable_checkpointing"] = False
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=workload.epochs, **quiet)
    trainer.fit(Module(), loader_for(workload, shuffle=True))


def with_accelerate(workload: Workload) -> None:
    accelerator = accelerate.Accelerator(cpu=True, kwargs_handlers=[accelerate.DistributedDataParallelKwargs(**TUNED)])
    model = warm_model(workload)
    model, optimizer, loader = accelerator.prepare(model, fused_adamw(model), loader_for(workload, shuffle=True))
    assert isinstance(model, DistributedDataParallel)
    end_epoch = EpochSaver()
    for _ in range(workload.epochs):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(step(model, batch)["loss"].mean())
            optimizer.step()
        end_epoch(model, optimizer)
    accelerator.wait_for_everyone()


def model_alone(workload: Workload, in_ddp: bool = False) -> None:
    """The limit: forward, backward and update on ready-made batches. Only `in_ddp` do the ranks communicate."""
    model = warm_model(workload)
    if in_ddp:
        join()
        model = DistributedDataParallel(model, **TUNED)  # type: ignore[arg-type]
    optimizer = fused_adamw(model)
    share = range(int(os.environ["RANK"]), len(workload.data), int(os.environ["WORLD_SIZE"]))
    batches = [moved(batch) for batch in loader_for(workload, sampler=share)]
    for batch in batches * workload.epochs:
        optimizer.zero_grad()
        step(model, batch)["loss"].mean().backward()
        optimizer.step()
