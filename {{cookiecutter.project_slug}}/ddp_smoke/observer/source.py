"""Reading the user's code around a line, which is given as file:line."""

from __future__ import annotations

import ast
import functools
import linecache
import re

COUNTS_OR_SHOWS = {"enumerate", "tqdm", "track", "iter"}  # these give all that they are given
HAS_ITS_OWN_END = re.compile(r"\b(islice|zip|zip_longest|cycle|chain|takewhile)\b")
TRUE_ON_ALL_RANKS = re.compile(r"[\w.]+ (!= -1|> -1|>= 0|> 1|is not None)")
OF_THE_RANK = re.compile(r"rank|main_proc|is_main|master|global_zero|process_index|primary|chief|gpu", re.IGNORECASE)


def text_at(place: str) -> str:
    path, _, number = place.rpartition(":")
    return linecache.getline(path, int(number or 0)).strip()


@functools.cache
def statements_around(place: str) -> list[ast.stmt]:
    """Those that hold the line, innermost first."""
    path, _, number = place.rpartition(":")
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(path))))
    except SyntaxError:
        return []
    statements = [node for node in nodes if isinstance(node, ast.stmt)]
    return [node for node in reversed(statements) if node.lineno <= int(number or 0) <= (node.end_lineno or 0)]


def code_at(place: str) -> str:
    """The whole statement, without its comment."""
    return next(map(ast.unparse, statements_around(place)), "")


def loop_at(place: str) -> ast.For | None:
    return next((node for node in statements_around(place)[:1] if isinstance(node, ast.For)), None)


def loader_of(loop: ast.For) -> ast.expr:
    """The `loader` of `for i, batch in enumerate(tqdm(loader))`."""
    node = loop.iter
    while isinstance(node, ast.Call) and node.args and ast.unparse(node.func).split(".")[-1] in COUNTS_OR_SHOWS:
        node = node.args[0]
    return node


def holds(place: str, *kinds: type[ast.AST]) -> bool:
    return any(isinstance(node, kinds) for around in statements_around(place)[:1] for node in ast.walk(around))


def takes_every_batch(place: str) -> bool:
    """Whether the line is a loop that ends only when its loader does."""
    loop = loop_at(place)
    if not loop or holds(place, ast.Break, ast.Return, ast.Yield):
        return False
    loader = ast.unparse(loader_of(loop))
    lines = linecache.getlines(place.rpartition(":")[0])
    assignments = [line for line in lines if line.lstrip().startswith(f"{loader} =")]
    return not any(map(HAS_ITS_OWN_END.search, [loader, *assignments]))


def rank_test_around(place: str) -> str:
    """The condition of an `if` around the line that seems to ask for the rank."""
    tests = [ast.unparse(node.test) for node in statements_around(place)[1:] if isinstance(node, ast.If)]
    return next((test for test in tests if OF_THE_RANK.search(TRUE_ON_ALL_RANKS.sub("", test))), "")


def name_assigned_at(place: str, default: str) -> str:
    """The `model` of `model = DDP(...)`."""
    for node in statements_around(place)[:1]:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name | ast.Attribute):
            return ast.unparse(node.targets[0])
    return default


def with_keyword(place: str, keyword: str) -> str:
    """The statement that makes the DDP wrapper, with one more argument."""
    code = code_at(place)
    if not re.search(r"(DDP|DistributedDataParallel)\(.*\)$", code):
        return ""
    without_it = re.sub(rf", {keyword.partition('=')[0]}=[\w.]+", "", code)
    return f"{without_it[:-1]}, {keyword})"


def is_in_a_generator(place: str) -> bool:
    """As in `while True: yield from loader`, whose passes need not end together."""
    return holds(place, ast.Yield, ast.YieldFrom)


def arguments_at(place: str, function: str) -> list[str]:
    """The first two of its call."""
    found = re.search(rf"\b{function}\(([\w.]+), ([\w.]+)[,)]", code_at(place))
    return list(found.groups()) if found else []


def files_of(places: list[str]) -> list[str]:
    """The text of each file that holds one of the lines."""
    return ["".join(linecache.getlines(path)) for path in {place.rpartition(":")[0] for place in places}]
