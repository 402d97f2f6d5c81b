"""train.py stays short and plain, and the extras stay apart from it."""

import ast
import re

import pytest
from processes import EXAMPLES

pytestmark = pytest.mark.quick
PROJECT = EXAMPLES.parent
TRAIN = (PROJECT / "train.py").read_text()
EXTRAS = {path.name: path.read_text() for path in (PROJECT / "ddp_extras").glob("*.py")}


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def private_names(source):
    attributes = {node.attr for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)}
    return {name for name in attributes if re.match("_[^_]|__[gs]etstate__", name)}


def test_train_py_has_at_most_1200_lines_and_its_loop_ends_within_400():
    ends = {node.name: node.end_lineno for node in ast.parse(TRAIN).body if hasattr(node, "name")}
    assert len(TRAIN.splitlines()) <= 1200
    assert max(ends[name] for name in ("Config", "main", "train", "compute_gradients")) <= 400


def test_the_file_in_the_repository_is_the_file_that_users_get(project):
    assert (project / "train.py").read_text() == TRAIN


def test_train_py_uses_no_private_name_of_ddp_and_only_these_others():
    of_python = {"_replace", "_exit", "_current_frames"}
    assert private_names(TRAIN) == of_python | {"_foreach_mul_", "_key"}  # torch's fused product; PyG's name of a store
    assert not [module for module in imports(TRAIN) if "._" in module]


def test_no_file_touches_ddps_reducer():
    for name, source in {"train.py": TRAIN, **EXTRAS}.items():
        assert not re.search(r"\.reducer\b|register_comm_hook|__setstate__\(|_ddp_params_and_buffers", source), name


def test_no_extra_imports_train_py_or_another_script():
    for name, source in EXTRAS.items():
        assert not {"train", "predict", "task", "ddp_smoke"} & {each.split(".")[0] for each in imports(source)}, name


def test_the_loop_has_torchs_protocol_in_torchs_order():
    calls = [
        "set_epoch",
        "zero_grad",
        "compute_gradients",
        "unscale_",
        "clip_grad_norm_",
        "scaler.step",
        "scaler.update",
    ]
    places = [TRAIN.index(f"{call}(") for call in calls]
    assert places == sorted(places)
