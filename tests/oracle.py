"""The plain single-process loop that train.py must equal. It uses torch's own mean, optimizers and schedulers."""

import runpy
from types import SimpleNamespace

import torch
import toy
from torch import nn
from torch.utils.data import default_collate

BATCH = 12


def recorded_batches(start, tmp_path, **settings):
    """The samples of each step, as the task saw them in one process. Other tests check that this order is sound."""
    record = tmp_path / "record"
    record.mkdir()
    settings = {name: value for name, value in settings.items() if name != "micro_batch_size"}
    start(out="recorded", env={"RECORD": record}, **settings).succeeded()
    return [[*map(int, line.split())] for line in (record / "seen-0.txt").read_text().splitlines()]


def plain_loss(model, batch, **arguments):
    return nn.functional.cross_entropy(model(batch).transpose(1, 2), batch["y"], **arguments)


def plain_loop(batches, optimizer, options=None, scheduler=None, clip=None, loss=plain_loss):
    options = options or toy.Options()
    data, model = toy.load_data(options)["train"], toy.Model(options)
    optimizer = optimizer(model)
    scheduler = scheduler and scheduler(optimizer)
    for ids in batches:
        batch = default_collate([data[index] for index in ids])
        if (batch["y"] != -100).any():
            loss(model, batch).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return model


@torch.no_grad()
def plain_scores(model, split, options=None):
    batch = default_collate(list(toy.load_data(options or toy.Options())[split]))
    hits = (model.eval()(batch).argmax(2) == batch["y"])[batch["y"] != -100]
    return {f"{split}/loss": plain_loss(model, batch).item(), f"{split}/accuracy": hits.double().mean().item()}


SGD = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "schedule": "constant"}


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


IN_ORDER = {"optimizer": "sgd", "lr": 0.1, "schedule": "constant", "batch_size": 8, "epochs": 3, "shuffle": False}


def module_of(path):
    return SimpleNamespace(**runpy.run_path(str(path)))


def plain_in_order(task, model=None, optimizers=None, loss=None, before=None, after=None, epochs=3, size=8, skip=()):
    """A plain loop over the task's training data in its own order, as with IN_ORDER. Return the model."""
    model, data = model or task.build_model(None, None), task.load_data(None)["train"]
    collate = task.build_collate(None, None, "train") if hasattr(task, "build_collate") else default_collate
    optimizers = optimizers or [torch.optim.SGD(model.parameters(), 0.1)]
    starts = [start for _ in range(epochs) for start in range(0, len(data), size)]
    for step, start in enumerate(starts):
        batch = collate([data[index] for index in range(start, min(start + size, len(data)))])
        if before:
            before(model, step)
        if start not in skip:
            model.zero_grad()
            (loss(model, batch, step) if loss else task.step(model, batch)["loss"].mean()).backward()
            for optimizer in optimizers:
                optimizer.step()
        if after:
            after(model, step)
    return model


@torch.no_grad()
def plain_val_loss(task, model):
    return task.step(model.eval(), default_collate(list(task.load_data(None)["val"])))["loss"].mean().item()
