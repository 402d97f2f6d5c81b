"""New inputs are batched as the training data was, and must have what it had."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

from torch.utils.data import DataLoader

import train
from ddp_extras import graphs, loaders, streams
from ddp_predict.trained import Trained
from train import UserError

# PyG's names for what a model reads. Where a Data lacks one, it gives None, and most layers go on without it.
INPUT_NAMES = ("x", "pos", "z", "node_type", "edge_index", "edge_attr", "edge_weight", "edge_type")
TO_GO_ON = "pass --accept-changes (in Python, accept_changes=True)"


def is_one_graph(value: Any) -> bool:
    return hasattr(value, "edge_stores")


def open_inputs(trained: Trained, name: str, inputs: Any) -> Any:
    """A split of train.py, for data that the model was not trained with."""
    task, config = trained.task, trained.config
    if name == "predict" and streams.has_lanes(inputs):
        raise UserError("Lanes have no order for the predictions to keep. Return a dataset or an IterableDataset.")
    has_collate = task.build_collate or isinstance(inputs, DataLoader) or is_one_graph(inputs)
    if trained.checkpoint["batching"].get("has_loader_collate") and not has_collate and not config.accept_changes:
        raise UserError(
            "Training's batches were made by its loader, but the new inputs come with none. Return them in a loader "
            f"of the same kind and with the same collate_fn. If they need none, {TO_GO_ON}."
        )
    known = {"graph_types": trained.graph_types()}
    return train.open_splits(task, {name: inputs}, trained.options, config, known)[0][name]


def check_batch(trained: Trained, batch: Any) -> None:
    full_graph = trained.checkpoint["batching"].get("full_graph")
    known = {(): full_graph} if full_graph else trained.graph_types()
    found = {place: graph for place, graph in graphs.graphs_in(batch).items() if place in known} if known else {}
    for place, graph in found.items():
        stores = {store._key: store for store in graph.stores}
        if unknown := [key for key in stores if key and key not in known[place]]:
            raise UserError(f"The model has never seen the types {unknown}. Drop them, or train with them.")
        for key, names in known[place].items():
            lacking = [name for name in INPUT_NAMES if name in names and name not in stores.get(key, ())]
            if lacking and not trained.config.accept_changes:
                raise UserError(
                    f"The inputs have no '{lacking[0]}' for {key or 'the graph'}, but the training data had. "
                    f"Add it. If the model does not need it, {TO_GO_ON}."
                )


class BatchMaker:
    """Called with the user's own samples, it gives their batch."""

    def __init__(self, trained: Trained) -> None:
        self.trained = trained

    def __call__(self, samples: Any) -> Any:
        inputs, collate = self.prepare(samples)
        return self.batch(inputs, collate, range(len(inputs)))

    def prepare(self, samples: Any) -> tuple[Any, Callable[[list[Any]], Any]]:
        """The task's inputs, and their collate function. A load_inputs with a parameter `samples` converts them."""
        task, options = self.trained.task, self.trained.options
        inputs = given = [samples] if is_one_graph(samples) else samples
        if task.load_inputs and "samples" in inspect.signature(task.load_inputs).parameters:
            inputs = task.load_inputs(options, self.trained.checkpoint["spec"], samples=given)
        elif is_one_graph(samples) and self.trained.checkpoint["batching"].get("full_graph"):
            inputs = samples
        if is_one_graph(inputs):
            return [inputs], itemgetter(0)
        if inputs is given:
            return list(given), self.training_collate
        collate = task.build_collate(options, {"predict": inputs}, "predict") if task.build_collate else None
        return inputs, collate or self.plain_collate()

    def batch(self, inputs: Any, collate: Any, numbers: range) -> Any:
        batch = collate([inputs[number] for number in numbers])
        check_batch(self.trained, batch)
        return batch

    def plain_collate(self, **pyg_options: Any) -> Any:
        known = self.trained.graph_types()
        return partial(graphs.collate_unscanned, graph_collate=train.GraphCollate, known=known, **pyg_options)

    @cached_property
    def training_collate(self) -> Any:
        """The task's own, or else its loader's. Data is loaded only if one of them needs it."""
        task, options = self.trained.task, self.trained.options
        has_loader = self.trained.checkpoint["batching"].get("has_loader_collate", not task.load_inputs)
        if not task.build_collate and not has_loader:
            return self.plain_collate()
        name, data = "predict", {"predict": self.trained.inputs()} if task.load_inputs else {}
        if not data or not (task.build_collate or isinstance(data[name], DataLoader)):
            data = task.load_data(options)
            name = "val" if "val" in data else "train"
        collate = task.build_collate(options, data, name) if task.build_collate else None
        if collate or not isinstance(data[name], DataLoader):
            return collate or self.plain_collate()
        _, collate, pyg_options = loaders.take_apart(name, data[name])
        return collate or self.plain_collate(**pyg_options)
