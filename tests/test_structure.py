"""The library keeps its shape: no circles, graph code behind one seam, and private names in one place each."""

import ast
import re

import pytest
import torch
from processes import EXAMPLES
from torch_geometric.data import Batch, HeteroData, InMemoryDataset

from engine import READING_ORDER
from engine.base import private as of_torch
from engine.graphs import private as of_pyg

pytestmark = pytest.mark.quick
PROJECT = EXAMPLES.parent
MODULES = {name: ast.parse((PROJECT / "engine" / f"{name}.py").read_text()) for name in READING_ORDER}
PYTHONS_OWN = {"_replace", "_fields", "_exit", "_current_frames"}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_every_module_is_listed_and_each_folder_comes_in_one_piece():
    files = {str(path.relative_to(PROJECT / "engine").with_suffix("")) for path in (PROJECT / "engine").glob("*/*.py")}
    assert files == set(READING_ORDER)
    folders = [name.split("/")[0] for name in READING_ORDER]
    assert folders == sorted(folders, key=folders.index)


def test_a_module_imports_only_earlier_ones_and_never_the_recipe():
    for place, (name, tree) in enumerate(MODULES.items()):
        own = [module for module in imports(tree) if re.match(r"(engine|train|predict|checks)\b", module)]
        assert {module.removeprefix("engine.").replace(".", "/") for module in own} <= set(READING_ORDER[:place]), name


def test_only_the_seam_is_seen_of_the_graph_code():
    for name, tree in MODULES.items():
        seen = {module for module in imports(tree) if re.match("engine.graphs|torch_geometric", module)}
        assert name.startswith("graphs/") or seen <= {"engine.graphs.seam"}, name


def test_private_names_are_used_only_in_the_private_modules():
    for name, tree in MODULES.items():
        used = {
            node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr)
        }
        used |= {module for module in imports(tree) if "._" in module}
        assert name.endswith("/private") or used <= PYTHONS_OWN, name


def test_torchs_private_names_do_what_they_did():
    tensors = [torch.ones(2), torch.ones(1)]
    copies = of_torch.copy_all(tensors)
    of_torch.multiply_all(tensors, torch.tensor(3.0))
    assert [tensor.tolist() for tensor in tensors + copies] == [[3, 3], [3], [1, 1], [1]]
    norm = torch.nn.BatchNorm2d(1)
    norm.register_buffer("cache", None, persistent=False)
    assert isinstance(norm, of_torch.BatchNorm) and of_torch.buffer_table(norm)["cache"] is None
    assert [of_torch.is_saved_buffer(norm, name) for name in ("running_var", "cache")] == [True, False]


def test_pygs_private_names_do_what_they_did():
    graph = HeteroData(y=1, a={"num_nodes": 2}, a__to__a={"edge_index": torch.tensor([[0], [1]])})
    batch, relation = Batch.from_data_list([graph, graph]), ("a", "to", "a")
    stores = of_pyg.stores_of(batch)
    assert list(stores) == ["", "a", relation] and list(of_pyg.values_of(stores[""])) == ["y"]
    assert of_pyg.node_counts_of(stores["a"]) == [2, 2]
    slices, increments = of_pyg.boundaries_of(batch, relation)
    assert slices["edge_index"].tolist() == [0, 1, 2] and increments["edge_index"].flatten().tolist() == [0, 0, 2, 2]
    of_pyg.set_graph_count(batch, 7)
    of_pyg.drop_types(batch)
    assert batch.num_graphs == 7 and batch.metadata() == ([], [])
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate([HeteroData(y=torch.ones(1))] * 3)
    assert len(of_pyg.joined_graphs(dataset).y) == 3
