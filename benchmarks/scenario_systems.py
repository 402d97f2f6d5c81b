"""Four ways to run scenario_task.py, each as its own documentation advises, and with nothing added.

Each resumes from its checkpoint if there is one, saves one every `every` steps, and leaves its result in result.pt.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import accelerate
import lightning
import scenario_task as task
import torch
import torch.distributed as dist
from harness import run_ours
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DistributedSampler
from torch_geometric.loader import DataLoader


def size() -> int:
    return int(os.environ["WORLD_SIZE"])


def batch_size() -> int:
    """The scenarios about gradients take all samples in each step, so that the order of samples cannot matter."""
    return task.SAMPLES if task.scenario() in ("counts", "rare", "bits") else task.BATCH


def loader(split: str, **arguments: Any) -> Any:
    return DataLoader(task.load_data()[split], batch_size() // size(), **arguments)


def dry_run_model() -> Any:
    """torch and PyG both say to call a lazy model once before wrapping it. $NO_DRY_RUN leaves that out."""
    model = task.build_model()
    if "NO_DRY_RUN" not in os.environ:
        with torch.no_grad():
            model.eval()(next(iter(loader("train"))))
    return model.train()


def finish(weights: Any, val_loss: Any) -> None:
    if os.environ["RANK"] == "0":
        torch.save({"weights": weights, "val_loss": float(val_loss)}, "result.pt")


def plain_ddp(every: int | None) -> None:
    """torch's tutorials: a DistributedSampler, a snapshot with the epoch's number, and an all-reduce for scores."""
    dist.init_process_group("gloo")
    plain, first = dry_run_model(), 0
    if Path("last.pt").exists():
        saved = torch.load("last.pt", weights_only=True)
        plain.load_state_dict(saved["model"])
        first = saved["epoch"] + 1
    model, optimizer = torch.nn.parallel.DistributedDataParallel(plain), torch.optim.SGD(plain.parameters(), task.RATE)
    samplers: Any = {name: DistributedSampler(data) for name, data in task.load_data().items()}  # type: ignore[arg-type]
    for epoch in range(first, task.epochs()):
        samplers["train"].set_epoch(epoch)
        for batch in loader("train", sampler=samplers["train"]):
            optimizer.zero_grad()
            task.step(model, batch)["loss"].mean().backward()
            optimizer.step()
        if dist.get_rank() == 0:
            torch.save({"model": plain.state_dict(), "epoch": epoch}, "last.pt")
    losses = torch.cat([task.step(plain.eval(), b)["loss"] for b in loader("val", sampler=samplers["val"])]).detach()
    totals = torch.tensor([losses.sum(), len(losses)])
    dist.all_reduce(totals)
    finish(plain.state_dict(), totals[0] / totals[1])


def with_lightning(every: int | None) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = dry_run_model()

        def training_step(self, batch: Any) -> Any:
            return task.step(self.model, batch)["loss"].mean()

        def validation_step(self, batch: Any) -> None:
            losses = task.step(self.model, batch)["loss"]
            self.log("val_loss", losses.mean(), sync_dist=True, batch_size=len(losses))

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), task.RATE)

    lightning.seed_everything(0)
    saver = ModelCheckpoint(
        ".", "last", every_n_train_steps=every, enable_version_counter=False, save_on_exception=True
    )
    strategy, module = DDPStrategy(cluster_environment=TorchElasticEnvironment()), Module()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=size(), strategy=strategy, max_epochs=task.epochs(), callbacks=[saver], logger=False
    )
    resume = "last.ckpt" if Path("last.ckpt").exists() else None
    trainer.fit(module, loader("train", shuffle=True), loader("val"), ckpt_path=resume)
    finish(module.model.state_dict(), trainer.callback_metrics["val_loss"])


def with_accelerate(every: int | None) -> None:
    """Its checkpointing example: save_state, load_state and skip_first_batches; and gather_for_metrics for scores."""
    settings = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
    accelerator, plain = accelerate.Accelerator(cpu=True, dataloader_config=settings), dry_run_model()
    optimizer = torch.optim.SGD(plain.parameters(), task.RATE)
    model, optimizer, train, val = accelerator.prepare(plain, optimizer, loader("train", shuffle=True), loader("val"))
    done = int(Path("state/step").read_text()) if Path("state/step").exists() else 0
    if done:
        accelerator.load_state("state")
    for epoch in range(done // len(train), task.epochs()):
        train.set_epoch(epoch)
        for batch in accelerator.skip_first_batches(train, done % len(train)) if done % len(train) else train:
            optimizer.zero_grad()
            accelerator.backward(task.step(model, batch)["loss"].mean())
            optimizer.step()
            done += 1
            if done % (every or len(train)) == 0:
                accelerator.save_state("state")
                Path("state/step").write_text(str(done))
                accelerator.wait_for_everyone()
    with torch.no_grad():
        losses = [accelerator.gather_for_metrics((plain.eval()(batch) - batch.y).square()) for batch in val]
    finish(plain.state_dict(), torch.cat(losses).mean())


def ours(every: int | None) -> None:
    flags = f"--optimizer sgd --lr {task.RATE} --schedule constant --batch-size {batch_size()} --epochs {task.epochs()}"
    flags += " --deterministic" if task.scenario() == "bits" else ""
    run_ours("--task", task.__file__, *flags.split(), "--out-dir", ".", "--checkpoint-every", every, "--device", "cpu")
    if os.environ["RANK"] == "0":
        row = json.loads(Path("metrics.jsonl").read_text().splitlines()[-1])
        finish(torch.load("last.pt", weights_only=True)["model"], row["val/loss"])


SYSTEMS = {"Plain DDP": plain_ddp, "Lightning": with_lightning, "Accelerate": with_accelerate, "train.py": ours}
