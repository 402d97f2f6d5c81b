"""Several ranks that write one file, and what could not be kept from changing the user's files."""

from __future__ import annotations

import ast
import linecache
import os
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ddp_smoke.observer.events import Event, Run
from ddp_smoke.observer.findings import Finding
from ddp_smoke.observer.processes import landlock_version
from ddp_smoke.observer.source import statements_around

LOCK_FILE = re.compile(r"(^|[._-])(lock|lck)(file)?$", re.IGNORECASE)
REFUSAL = re.compile(r"^.*(Permission denied|smoke cannot redirect|cannot overwrite existing file).*", re.MULTILINE)
FILE_KEYWORDS = ("file", "filename")


class Write(NamedTuple):
    rank: int
    moment: int  # how many collectives the rank had called: a barrier can make the ranks take turns
    event: Event


def is_a_librarys_own(path: str) -> bool:
    """A lock file, or a cache, such as those in ~/.cache, ~/.config and ~/.triton."""
    caches = [os.environ.get(name) for name in ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "MPLCONFIGDIR")]
    starts = [f"{Path.home().resolve()}/.", *(f"{os.path.realpath(cache)}/" for cache in caches if cache)]
    return path.startswith(tuple(starts)) or "-packages/" in path or bool(LOCK_FILE.search(os.path.basename(path)))


def writes_by_file(run: Run) -> dict[str, list[Write]]:
    writes = defaultdict(list)
    for process in run.ranks:
        moment = 0
        # A line such as `trainer.fit()` is a library's, whose writes the user cannot put under a condition.
        of_all_ranks = {event.at for event in process.of("collective", "step")}
        for event in process.of("wrote", "collective"):
            moment += event.kind == "collective"
            if event.kind == "wrote" and event.at not in of_all_ranks and not is_a_librarys_own(event.path):
                writes[event.path].append(Write(process.rank or 0, moment, event))
    return writes


def ranks_of(writes: list[Write]) -> set[int]:
    return {write.rank for write in writes}


def opened_paths(code: ast.AST) -> Iterator[ast.expr]:
    """The path in `log = open(path, "w")`, or in a call of logging's."""
    for call in ast.walk(code):
        if isinstance(call, ast.Call) and re.search(r"^open$|FileHandler$|basicConfig$", ast.unparse(call.func)):
            yield from call.args[:1] or [each.value for each in call.keywords if each.arg in FILE_KEYWORDS]


def rank_expression(writes: list[Write]) -> str:
    for name in writes[0].event.ranks:
        if all(write.event.ranks.get(name) == write.rank for write in writes):
            return name
    return "torch.distributed.get_rank()" if writes[0].event.has_group else 'int(os.environ.get("RANK", 0))'


def fix(writes: list[Write]) -> str:
    first, rank = writes[0].event, rank_expression(writes)
    in_general = f"if {rank} == 0:\n    ...  # the lines that write the file"
    if not first.at or not statements_around(first.at):
        return in_general
    source, statement = "".join(linecache.getlines(first.at.rpartition(":")[0])), statements_around(first.at)[0]
    code = textwrap.dedent(ast.get_source_segment(source, statement, padded=True) or "")
    body = statement.body if isinstance(statement, ast.With) else [statement]
    if len(body) == 1 and isinstance(body[0], ast.Expr):  # a longer block may hold training, which all ranks must do
        return f"if {rank} == 0:\n{textwrap.indent(code, '    ')}"
    for node in opened_paths(statement.items[0] if isinstance(statement, ast.With) else statement):
        path = ast.get_source_segment(source, node) or ""
        before, _, after = code.partition("(")
        changed = before + "(" + after.replace(path, f"{path} if {rank} == 0 else os.devnull", 1)
        return changed.partition(":\n")[0] + ":" if isinstance(statement, ast.With) else changed
    if isinstance(statement, ast.Assign) and first.has_group:  # a dataset that downloads or processes its files
        wait = "torch.distributed.barrier()"
        return f"if {rank} != 0:\n    {wait}  # rank 0 goes first\n{code}\nif {rank} == 0:\n    {wait}"
    return in_general


def finding(writes: list[Write]) -> Finding:
    """They are of one file, by several ranks."""
    path = writes[0].event.path
    name = path if os.path.relpath(path).startswith("..") else os.path.relpath(path)
    ranks_at = defaultdict(set)
    for write in writes:
        if write.event.replaces:
            ranks_at[write.moment].add(write.rank)
    at = tuple(dict.fromkeys(write.event.at for write in writes))
    if together := [ranks for ranks in ranks_at.values() if len(ranks) > 1]:
        text = (
            f"{len(together[0])} ranks write the same file at the same time: {name}\n"
            "Each one empties the file while another writes it, so it can end up corrupt. Let only rank 0 write.\n"
            "If other ranks read the file next, call torch.distributed.barrier() on all ranks before they do."
        )
        return Finding("FAIL", text, at, fix(writes))
    if ranks_at:
        text = f"Several ranks write the same file in turn: {name}\nA later write can replace an earlier rank's."
    else:
        text = f"Several ranks append to the same file: {name}\nTheir lines are mixed, and on NFS some can be lost."
    return Finding("note", text, at, fix(writes))


def shared_files(run: Run) -> list[Finding]:
    by_file = writes_by_file(run)
    found = [finding(writes) for writes in by_file.values() if len(ranks_of(writes)) > 1]
    by_lines: dict[tuple[str, ...], Finding] = {}
    for each in sorted(found, key=lambda each: each.verdict != "FAIL"):
        by_lines.setdefault(each.at, each)  # one line may write a file in each epoch
    if by_file and not found and len(run.ranks) > 1:
        return [Finding("ok", "The script's ranks do not write the same file.")]
    return list(by_lines.values())


def protection(run: Run) -> list[Finding]:
    found = []
    output = run.folder / "output"
    if refusal := output.exists() and REFUSAL.search(output.read_text(errors="replace")):
        text = (
            "A write may have failed because of smoke, which keeps your files unchanged. It redirects the writes of\n"
            "Python, and refuses those of shells, other programs and most C libraries. The command printed:\n"
        )
        found.append(Finding("note", text + f"    {refusal[0].strip()[:200]}"))
    if not landlock_version():
        text = (
            "This system has no Landlock (Linux 5.13 or newer). Python's writes were redirected, and rm, mv and cp\n"
            "were refused. Your files were not protected from other programs, a shell's > and >>, or C libraries."
        )
        found.append(Finding("note", text))
    return found


def check(run: Run) -> list[Finding]:
    return shared_files(run) + protection(run)
