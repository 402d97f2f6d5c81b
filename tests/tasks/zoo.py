"""Every lazy layer of PyG and torch, found by inspection, side by side in one model, on graphs with empty types."""

import inspect
import re
import warnings
from functools import partial

import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch_geometric.data import HeteroData

warnings.filterwarnings("ignore", module="torch_geometric")

WIDTH, OUT = 4, 4
RELATIONS = [("a", "r", "a"), ("b", "s", "b"), ("a", "t", "b"), ("b", "u", "a")]
METADATA = (["a", "b"], RELATIONS)
ARGUMENTS = {  # for the constructors' other required arguments
    **dict.fromkeys(["out_channels", "hidden_channels", "out_features"], OUT),
    **dict.fromkeys(["K", "dim", "kernel_size", "num_layers", "num_relations", "num_types", "filter_size"], 2),
    **dict.fromkeys(["num_node_types", "num_edge_types", "edge_type_emb_dim", "edge_dim", "edge_attr_emb_dim"], 2),
    "aggregators": ["mean", "max"],
    "scalers": ["identity"],
    "deg": torch.ones(4),
    "first_aggr": True,
    "alpha": 0.1,
    "num_heads": 2,
    "num_nodes": 100,
    "space_dimensions": 2,
    "propagate_dimensions": 2,
    "k": 2,
    "metadata": METADATA,
    "types": METADATA[0],
}


def make_graph(number):
    generator, graph = torch.Generator().manual_seed(number), HeteroData()
    counts = {"a": 3, "b": 2 if number % 5 == 4 else 0}  # most batches have no b at all
    for kind in (kind for kind in counts if counts[kind]):
        graph[kind].x = torch.randn(counts[kind], WIDTH, generator=generator)
    for relation in (r for r in RELATIONS if counts[r[0]] and counts[r[2]]):
        graph[relation].edge_index = torch.stack(
            [torch.randint(counts[end], (3,), generator=generator) for end in relation[::2]]
        )
    return graph


def load_data(options):
    return {
        "train": [make_graph(number) for number in range(11)],
        "val": [make_graph(number) for number in range(20, 25)],
    }


def load_inputs(options, spec):
    return [make_graph(number) for number in range(20, 24)]  # none has a b


def construct(cls):
    parameters = inspect.signature(cls.__init__).parameters
    wanted = [n for n, p in parameters.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD][1:]
    wanted += [name for name in ("types", "num_heads", "add_self_loops") if name in parameters]
    wanted += ["aggregators", "scalers", "deg"] * (cls is pyg.PNA)
    lazy = {
        "in_channels": -1,
        "channels": -1,
        "add_self_loops": cls is pyg.ClusterGCNConv,
        "nn": nn.Linear(2, WIDTH * OUT),
    }
    return cls(**{name: (ARGUMENTS | lazy)[name] for name in wanted})


class Adapter(nn.Module):
    """Gives a layer the further inputs that its forward pass requires."""

    def __init__(self, cls):
        super().__init__()
        self.layer = construct(cls)
        parameters = inspect.signature(cls.forward).parameters
        self.needs = [n for n, p in parameters.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD][
            2:
        ]
        self.needs += ["edge_attr"] * (
            cls.__name__ in ("GMMConv", "HEATConv", "NNConv") and "edge_attr" not in self.needs
        )

    def forward(self, x, edge_index):
        nodes, edges = len(x[0] if isinstance(x, tuple) else x), edge_index.shape[1]
        inputs = {
            **dict.fromkeys(["edge_index", "pos_edge_index", "neg_edge_index", "hyperedge_index"], edge_index),
            **dict.fromkeys(["node_type", "type_vec"], torch.zeros(nodes, dtype=torch.long)),
            "edge_type": torch.zeros(edges, dtype=torch.long),
            "edge_attr": torch.full((edges, 2), 0.5),
            "pos": torch.zeros(nodes, 3),
            "x_0": x,
        }
        return self.layer(x, *[inputs[name] for name in self.needs])


def in_hetero_conv(cls):
    takes = inspect.signature(cls.forward).parameters
    bipartite = "tuple[" in str(takes["x"].annotation).lower() and "pos" not in takes
    relations = RELATIONS[: 1 if cls.__name__ in NO_EMPTY_TYPES else 4 if bipartite else 2]
    return pyg.HeteroConv({relation: Adapter(cls) for relation in relations})


class OnNodes(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, nodes, edges):
        return self.call(self.layer, nodes)


class Homogeneous(nn.Module):
    def __init__(self, second):
        super().__init__()
        self.first, self.second = pyg.SAGEConv((-1, -1), OUT), second

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


def torch_layer(cls):
    dimensions = int((re.search(r"(\d)d$", cls.__name__) or [0, 0])[1])

    def call(layer, nodes):
        x = nodes["a"].view(-1, WIDTH, *[1] * dimensions) * torch.arange(2.0**dimensions).view([2] * dimensions).cos()
        return {"a": layer(x).flatten(1)}

    return OnNodes(construct(cls), call)


def builders():
    found = {}
    for name, cls in inspect.getmembers(pyg, inspect.isclass):
        if re.search(r"^ +(in_)?channels \([^:]*:[\s\S]{0,200}?`-1`", cls.__doc__ or "", re.MULTILINE):
            takes_dicts = "x_dict" in inspect.signature(cls.forward).parameters
            found[name] = partial(construct if takes_dicts else in_hetero_conv, cls)
    found["HeteroDictLinear"] = lambda: OnNodes(construct(pyg.HeteroDictLinear), lambda layer, nodes: layer(nodes))
    found["MLP"] = lambda: OnNodes(pyg.MLP([-1, OUT, OUT], norm=None), lambda layer, nodes: {"a": layer(nodes["a"])})
    found["to_hetero"] = lambda: pyg.to_hetero(Homogeneous(pyg.GATConv((-1, -1), OUT, add_self_loops=False)), METADATA)
    found["to_hetero_with_bases"] = lambda: pyg.to_hetero_with_bases(
        Homogeneous(pyg.SAGEConv(-1, OUT)), METADATA, 2, in_channels={"x": OUT}
    )
    for name, cls in inspect.getmembers(nn, inspect.isclass):
        if issubclass(cls, LazyModuleMixin):
            found[name] = partial(torch_layer, cls)
    return found


NO_EMPTY_TYPES = ["ChebConv", "FeaStConv"]  # plain PyG fails when they get no node or edge
# Layers that fail in plain PyG, with no engine, and a word from the error that says why.
CANNOT = {
    "GravNetConv": "requires",
    "PANConv": "requires",
    "SplineConv": "requires",
    "MixHopConv": "uninitialized parameter",
    "TAGConv": "uninitialized parameter",
    "NNConv": "only one dimension can be inferred",
    "LINKX": "must match the size",
    "PNA": "negative dimension",
    "PNAConv": "negative dimension",
}


def build_model(options, spec):
    return nn.ModuleDict({name: build() for name, build in builders().items() if name not in CANNOT})


def outputs(layer, batch):
    """One number a graph."""
    total = 0
    for kind, x in layer(batch.x_dict, batch.edge_index_dict).items():
        total = total + pyg.global_add_pool(x.tanh().mean(1, keepdim=True), batch[kind].batch, batch.num_graphs)[:, 0]
    return total


def predict(model, batch):
    return {name: outputs(layer, batch) for name, layer in model.items()}


def step(model, batch):
    errors = {name: (value - 1).square() for name, value in predict(model, batch).items()}
    return {"loss": sum(errors.values()), **errors}
