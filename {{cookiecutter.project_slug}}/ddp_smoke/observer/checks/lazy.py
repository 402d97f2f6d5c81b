"""A lazy layer that reaches DDP. The fix is a warm-up, written from the script's own training loop."""

from __future__ import annotations

import ast
import linecache
import textwrap
from contextlib import suppress

from ddp_smoke.observer.events import Event
from ddp_smoke.observer.findings import Finding

ANY_LOOP = ["for batch in loader:", "    {model}(batch)  # as the training loop moves the batch and calls the model"]


def names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def loop_that_calls(tree: ast.AST, names: set[str]) -> list[str]:
    """The innermost `for` around the model's first call, with the lines that prepare its inputs."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) in names]
    for call in sorted(calls, key=lambda node: node.lineno):
        loops = [node for node in ast.walk(tree) if isinstance(node, ast.For) and call in ast.walk(node)]
        if not loops:
            continue
        forward = "{model}" + ast.unparse(call).removeprefix(ast.unparse(call.func))
        needed, body = names_in(call) - names, [forward]
        for line in reversed([line for line in loops[-1].body if (line.end_lineno or 0) < call.lineno]):
            if isinstance(line, ast.Assign) and names_in(line.targets[0]) & needed:
                needed |= names_in(line.value)
                body.insert(0, ast.unparse(line))
        if not names_in(loops[-1].target) & needed:  # full-batch training
            return ["for _ in range(1):", *(f"    {line}" for line in body)]
        return [ast.unparse(loops[-1]).partition("\n")[0], *(f"    {line}" for line in body)]
    return ANY_LOOP


def warm_up(at: str) -> str:
    path, _, number = at.rpartition(":")
    model, before, loop = "model", "", ANY_LOOP
    with suppress(SyntaxError, StopIteration, ValueError):
        tree = ast.parse("".join(linecache.getlines(path)))
        line = next(
            node
            for node in ast.walk(tree)
            if isinstance(node, (ast.Assign, ast.Expr)) and node.lineno <= int(number) <= (node.end_lineno or 0)
        )
        if isinstance(line.value, ast.Call) and line.value.args:
            given = line.value.args[0]
            if isinstance(given, (ast.Name, ast.Attribute)):
                model = ast.unparse(given)
            else:
                before = f"model = {ast.unparse(given)}  # and give DDP this `model`\n"
        loop = loop_that_calls(tree, {model, *map(ast.unparse, getattr(line, "targets", []))})
    stop = f"    if not any(map(torch.nn.parameter.is_lazy, {model}.parameters())):\n        break"
    body = textwrap.indent("\n".join([*loop, stop]).replace("{model}", model), "    ")
    return f"# Before that line, once the data is ready:\n{before}with torch.no_grad():\n{body}"


def lazy_layer(event: Event) -> Finding:
    more = f" and {len(event.names) - 1} more" if event.names[1:] else ""
    text = (
        f"A lazy layer reaches DDP with no shape yet: {event.names[0]}{more}.\n"
        "On GPUs DDP refuses the model in the same way. A forward pass gives the layers their shapes.\n"
        "If a layer is never called, remove it or give it its input size."
    )
    return Finding("FAIL", text, (event.at,), warm_up(event.at))
