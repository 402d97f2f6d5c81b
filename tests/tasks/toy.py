"""An awkward little task: unequal item counts, a rarely used branch, optional noise, and planned faults."""

import os
import random
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn


@dataclass
class Options:
    samples: int = 53
    val_samples: int = 11
    dropout: float = 0.0
    augment: bool = False
    hidden: int = 8


class Samples:
    """Sample i has (i % 5) * 2 labelled positions of 8, so some have none. Every thirteenth takes the rare branch."""

    def __init__(self, first, count, augment):
        generator = torch.Generator().manual_seed(first)
        self.ids, self.augment = range(first, first + count), augment
        self.x = torch.randn(count, 8, 4, generator=generator)
        self.y = self.x[..., :3].argmax(2)
        for row, number in enumerate(self.ids):
            self.y[row, (number % 5) * 2 :] = -100

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        noise = torch.randn(8, 4) + random.random() + np.random.rand() if self.augment else 0
        return {"id": self.ids[index], "x": self.x[index] + 0.2 * noise, "y": self.y[index]}


def load_data(options):
    data = {"train": Samples(0, options.samples, options.augment)}
    if options.val_samples:
        data |= {"val": Samples(1001, options.val_samples, False), "test": Samples(2001, 7, False)}
    return data


class Model(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, options.hidden), nn.Tanh(), nn.Dropout(options.dropout))
        self.head, self.rare = nn.Linear(options.hidden, 3), nn.Linear(4, 3)
        generator = torch.Generator().manual_seed(1)
        for parameter in self.parameters():
            parameter.data = 0.5 * torch.randn(parameter.shape, generator=generator)

    def forward(self, batch):
        logits, rare = self.head(self.body(batch["x"])), batch["id"] % 13 == 1
        return logits + self.rare(batch["x"]) * rare[:, None, None] if rare.any() else logits


def build_model(options, spec):
    return Model(options)


CALLS = {True: 0, False: 0}


def observe(model, batch):
    """Record the samples in $RECORD, and act on $FAULT: rank, train or eval, number of the call, signal."""
    rank = os.environ.get("RANK", "0")
    CALLS[model.training] += 1
    if model.training and "RECORD" in os.environ:
        with (Path(os.environ["RECORD"]) / f"seen-{rank}.txt").open("a") as file:
            print(*batch["id"].tolist(), file=file)
    *when, name = os.environ.get("FAULT", "-").split()
    if when == [rank, "train" if model.training else "eval", str(CALLS[model.training])]:
        os.killpg(0, getattr(signal, name)) if os.getpgrp() == os.getpid() else os.kill(
            os.getpid(), getattr(signal, name)
        )


def step(model, batch, context=None):
    if not (context and context.is_repeat):
        observe(model, batch)
    logits, labelled = model(batch), batch["y"] != -100
    loss = nn.functional.cross_entropy(logits.transpose(1, 2), batch["y"], reduction="none")
    return {"loss": loss, "weight": labelled, "accuracy": (logits.argmax(2) == batch["y"])[labelled]}
