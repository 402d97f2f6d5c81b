"""Small tasks from random mixes of traits, each with the plain loop that it must match. $TRAITS is the seed."""

import os
import random
import signal
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_geometric.data import Data

CHOICES = {
    "part": ["plain", "frozen", "thawed", "refrozen", "tied", "unused", "rare", "sparse"],
    "buffer": ["none", "constant", "counter", "cache", "frozen norm", "spectral", "local"],
    "dtype": [torch.float32, torch.float32, torch.float64],
    "loss": ["items", "masked", "class weights", "scalar", "batch_loss", "annealed"],
    "batch": ["tuple", "dict", "dataclass", "namespace"],
    "source": ["list", "dataset", "loader", "stream", "lanes", "sized"],
    "optimizer": ["sgd", "momentum", "adamw", "two"],
    "schedule": ["constant", "cosine", "linear", "wsd", "step", "own"],
    "average": [None, None, 0.7],
    "clip": [None, 0.3],
}
INDEXED = ("list", "dataset", "loader", "sized")


def draw(seed):
    chance = random.Random(seed)
    traits = SimpleNamespace(**{name: chance.choice(values) for name, values in CHOICES.items()})
    traits.samples, traits.batch_size = chance.randint(5, 23), chance.randint(2, 9)
    traits.micro = [chance.choice([None, chance.randint(1, traits.batch_size)]) for _ in range(2)]
    traits.ranks, traits.workers = [chance.randint(1, 3) for _ in range(2)], chance.choice([0, 0, 0, 1])
    traits.epoch_steps = -(-traits.samples // traits.batch_size)
    traits.total, traits.stop = 2 * traits.epoch_steps, chance.randint(1, 2 * traits.epoch_steps)
    if traits.source == "lanes":
        traits.micro = [chance.randint(1, traits.batch_size)] * 2
    if traits.source in ("stream", "lanes") and traits.schedule == "step":
        traits.schedule = "linear"
    traits.has_queue = chance.random() < 0.4  # that after_step fills
    traits.order = chance.choice([None, "sample_order", "set_epoch"]) if traits.source in INDEXED else None
    traits.every = chance.choice(["step", "epoch"]) if traits.schedule == "own" else None
    traits.is_full_graph = traits.source == "list" and not traits.order and chance.random() < 0.7
    if traits.is_full_graph:
        traits.batch_size, traits.epoch_steps, traits.total, traits.stop = traits.samples, 1, 2, 1
    return traits


@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class Net(nn.Module):
    def __init__(self, traits):
        super().__init__()
        torch.manual_seed(0)
        self.traits = traits
        self.first, self.second, self.head = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)
        self.first.requires_grad_(traits.part not in ("frozen", "thawed"))
        if traits.part == "tied":
            self.second.weight = self.first.weight
        if traits.part in ("unused", "rare", "sparse"):
            self.extra = nn.Embedding(4, 3, sparse=traits.part == "sparse")
        if traits.buffer in ("constant", "counter", "local"):
            self.state = nn.Buffer(torch.full((3,), 0.1))
        if traits.buffer == "frozen norm":
            self.norm = nn.BatchNorm1d(3).requires_grad_(False).eval()
        if traits.buffer == "spectral":
            nn.utils.parametrizations.spectral_norm(self.head)
        self.queue = nn.Buffer(torch.zeros(3))
        self.cache = nn.Buffer(torch.zeros(0), persistent=False)

    def forward(self, x):
        traits = self.traits
        if traits.buffer == "cache" and len(self.cache) < len(x):
            self.cache = torch.ones(len(x), dtype=x.dtype)
        if traits.buffer in ("counter", "local") and self.training:
            self.state.add_(0.05 if traits.buffer == "counter" else x.mean(0) / 10)
        hidden = self.first(x).tanh() + self.queue / 4 + (self.state if hasattr(self, "state") else 0)
        is_rare = x[:, :1] > 1
        if traits.part in ("rare", "sparse") and is_rare.any():
            hidden = hidden + is_rare * self.extra((x[:, 1] > 0).long() * 0)
        return self.head(self.second(self.norm(hidden) if hasattr(self, "norm") else hidden).tanh())


class Rotating:
    """Each epoch, its samples move on by two places."""

    def __init__(self, samples):
        self.samples, self.epoch = samples, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[(index + 2 * self.epoch) % len(self)]


class Task:
    """The functions of a task file."""

    def __init__(self, traits):
        self.traits = traits
        x = torch.randn(traits.samples, 3, generator=torch.Generator().manual_seed(1), dtype=traits.dtype)
        self.samples = list(zip(x, x.argmax(1), strict=True))

    def load_data(self, options):
        samples, size = self.samples, self.traits.batch_size
        scored = {"val_first": samples[:2], "val_last": samples[-3:]}
        if self.traits.is_full_graph:
            x, y = torch.utils.data.default_collate(samples)
            return {"train": Data(x=x, y=y), **scored}
        if self.traits.order == "set_epoch":
            samples = Rotating(samples)

        def lane(number, lanes, epoch):
            """Dealt so that each step has the samples of the plain order."""
            return [
                s for n, s in enumerate(samples) if size * number // lanes <= n % size < size * (number + 1) // lanes
            ]

        kinds = {
            "dataset": torch.utils.data.ConcatDataset([samples]),
            "loader": torch.utils.data.DataLoader(samples),
            "stream": type("Stream", (torch.utils.data.IterableDataset,), {"__iter__": lambda _: iter(samples)})(),
            "lanes": lane,
        }
        return {"train": kinds.get(self.traits.source, samples), **scored}

    def sample_sizes(self, data, split):
        is_sized = self.traits.source == "sized" and split == "train"
        return [1 + 400 * (n % 3) for n in range(len(self.samples))] if is_sized else None

    def sample_order(self, data, epoch):
        """Some samples come twice, and some never."""
        return [(n * n + epoch) % len(self.samples) for n in range(len(self.samples))]

    def collate(self, samples):
        x, y = torch.utils.data.default_collate(samples)
        return {"tuple": lambda x, y: (x, y), "dict": dict, "dataclass": Pair}.get(self.traits.batch, SimpleNamespace)(
            x=x, y=y
        )

    def build_collate(self, options, data, split):
        return self.collate

    def build_model(self, options, spec):
        return Net(self.traits).to(self.traits.dtype)

    def switch(self, model, step):
        if self.traits.part in ("thawed", "refrozen"):
            model.first.requires_grad_((step >= 2) == (self.traits.part == "thawed"))

    def before_step(self, model, context):
        self.switch(model, context.step)
        if context.step + 1 == int(os.environ.get("STOP", -1)):
            signal.raise_signal(signal.SIGTERM)

    def step(self, model, batch, context):
        batch = (batch.x, batch.y) if isinstance(batch, Data) else batch
        x, y = batch if isinstance(batch, tuple) else (batch if isinstance(batch, dict) else vars(batch)).values()
        logits, kind = model(x), self.traits.loss
        weights = torch.tensor([0.2, 1, 3] if kind == "class weights" else [1, 1, 1], dtype=x.dtype)
        losses = nn.functional.cross_entropy(logits, y, weights, reduction="none")
        return {
            "items": lambda: {"loss": losses},
            "annealed": lambda: {"loss": losses * (1 + context.step / context.total_steps)},
            "masked": lambda: {"loss": losses * (y > 0), "weight": y > 0},
            "class weights": lambda: {"loss": losses, "weight": weights[y]},
            "scalar": lambda: {"loss": losses[y > 0].mean(), "count": (y > 0).sum()},
            "batch_loss": lambda: {"_losses": losses},
        }[kind]() | {"_keys": logits[:, 0], "margin": logits[:, 0] - logits[:, 1]}

    def after_step(self, model, outputs, context):
        model.queue = torch.cat([model.queue, outputs["_keys"].detach()])[-3:]

    def batch_loss(self, outputs):
        return outputs["_losses"].logsumexp(0)

    def build_optimizer(self, model, config):
        kind, head = self.traits.optimizer, list(model.head.parameters())
        rest = [parameter for name, parameter in model.named_parameters() if not name.startswith("head")]
        if kind == "two":
            return [torch.optim.SGD(rest, 0.1), torch.optim.Adam(head, 0.01, eps=1e-3)]
        if kind == "adamw":
            return [torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)]
        return [torch.optim.SGD(model.parameters(), 0.1, 0.9 if kind == "momentum" else 0)]

    def build_scheduler(self, optimizer, config):
        return lr_scheduler.ExponentialLR(optimizer, 0.9)

    def functions(self):
        absent = ["batch_loss"] * (self.traits.loss != "batch_loss") + ["build_scheduler"] * (
            self.traits.schedule != "own"
        )
        names = "load_data sample_sizes build_collate build_model before_step step batch_loss"
        names += " build_optimizer build_scheduler" + " after_step" * self.traits.has_queue
        names += " sample_order" * (self.traits.order == "sample_order")
        return {name: getattr(self, name) for name in names.split() if name not in absent}


def plain_loop(traits):
    """Whole batches, torch's own means, and torch's own schedulers."""
    task, total = Task(traits), traits.total
    model = task.build_model(None, None)
    optimizers = task.build_optimizer(model, None)
    last = -(-total // 5)
    schedule = {
        "constant": lambda o: lr_scheduler.ConstantLR(o, 1),
        "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, total),
        "linear": lambda o: lr_scheduler.LinearLR(o, 1, 0, total),
        "wsd": lambda o: lr_scheduler.LambdaLR(o, lambda step: min(1, (total - step) / last)),
        "step": lambda o: lr_scheduler.StepLR(o, traits.epoch_steps),
        "own": lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    }[traits.schedule]
    schedulers = list(map(schedule, optimizers))
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(traits.average or 0))
    for step in range(total):
        start = step % traits.epoch_steps * traits.batch_size
        epoch, samples = step // traits.epoch_steps, task.samples
        if traits.order == "sample_order":
            samples = [samples[number] for number in task.sample_order(None, epoch)]
        if traits.order == "set_epoch":
            samples = samples[2 * epoch :] + samples[: 2 * epoch]
        x, y = torch.utils.data.default_collate(samples[start : start + traits.batch_size])
        task.switch(model, step)
        logits, targets = model(x), y.where(y > 0, -100) if traits.loss in ("masked", "scalar") else y
        weights = torch.tensor([0.2, 1, 3], dtype=x.dtype) if traits.loss == "class weights" else None
        loss = nn.functional.cross_entropy(logits, targets, weights) * (
            1 + step / total if traits.loss == "annealed" else 1
        )
        if traits.loss == "batch_loss":
            loss = nn.functional.cross_entropy(logits, y, reduction="none").logsumexp(0)
        if (targets >= 0).any():
            model.zero_grad()
            loss.backward()
            gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
            norm = sum(gradient.to_dense().square().sum() for gradient in gradients).sqrt().item()
            for gradient in gradients if traits.clip else []:
                gradient.mul_(min(1, traits.clip / (norm + 1e-6)))
            for optimizer in optimizers:
                optimizer.step()
            if traits.has_queue:
                task.after_step(model, {"_keys": logits[:, 0]}, None)
            average.module.cache = model.cache  # torch cannot follow a buffer that grows
            average.update_parameters(model)
        for scheduler in schedulers if traits.every != "epoch" or (step + 1) % traits.epoch_steps == 0 else []:
            scheduler.step()
    return (average.module if traits.average else model).eval()


if "TRAITS" in os.environ:
    globals().update(Task(draw(int(os.environ["TRAITS"]))).functions())
