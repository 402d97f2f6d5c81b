"""Telling a training script from a task without importing it, which would run it."""

from __future__ import annotations

import ast
import symtable
from pathlib import Path

from ddp_smoke import Failure

REQUIRED = {"load_data", "build_model", "step"}


def calls_on_import(tree: ast.Module) -> set[str]:
    """The names that the top-level code calls, itself or through the file's own functions and classes."""
    defined = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    statements = [node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
    pending = [node for node in statements if not (isinstance(node, ast.If) and "__main__" in ast.dump(node.test))]
    called: set[str] = set()
    while pending:
        functions = [node.func for node in ast.walk(pending.pop()) if isinstance(node, ast.Call)]
        names = {getattr(function, "id", None) or getattr(function, "attr", "") for function in functions} - called
        called |= names
        pending += [defined[name] for name in names if name in defined]
    return called


def refuse_script(path: Path) -> None:
    source = path.read_bytes()
    tree = ast.parse(source, path)
    symbols = symtable.symtable(ast.unparse(tree), str(path), "exec").get_symbols()
    missing = REQUIRED - {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    called = calls_on_import(tree)
    may_hide_names = b"import *" in source or "globals" in called
    trains = bool(called & {"backward", "init_process_group"}) and bool(missing or "build_model" in called)
    if trains or (missing and not may_hide_names):
        seen = "it trains when it is imported" if trains else f"it does not define {', '.join(sorted(missing))}"
        raise Failure(
            f"{path} is not a task: {seen}. It was not run. To examine a training script, give its command:\n"
            f"    python smoke.py -- torchrun --nproc_per_node=2 {path}"
        )
