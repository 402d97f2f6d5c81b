"""Libraries that open a path in C, C++ or Rust are given the path in the layer."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from ddp_smoke.observer.inside import layer, writes
from ddp_smoke.observer.inside.layer import find, readable, writable
from ddp_smoke.observer.inside.patching import after_import, wrap


def read(path: str, *_: Any, **__: Any) -> str:
    with suppress(OSError):
        entry = find(path)
        if entry.original != entry.path:
            return readable(entry)
        return path if os.path.isabs(path) else entry.path
    return path


def update(path: str, *_: Any, **__: Any) -> str:
    return writable(find(path))


def replace(path: str, *_: Any, **__: Any) -> str:
    entry = find(path)
    if writes.is_device(entry.original or "") or path == entry.copy:
        return path
    writes.record(entry, replaces=True)
    return writable(entry, keep_contents=False)


def mapped(path: str, shared: bool = False, *_: Any, **__: Any) -> str:
    return update(path) if shared else read(path)


def by_mode(path: str, mode: str = "r", *_: Any, **__: Any) -> str:
    if mode in ("r", "rb"):
        return read(path)
    return replace(path) if mode in ("w", "wb") else update(path)


def database(path: str, *_: Any, **__: Any) -> str:
    """SQLite may write beside a database that it only reads, so it always gets a copy."""
    address = urlsplit(path) if path.startswith("file:") else None
    name = unquote(address.path) if address else path
    if name in ("", ":memory:") or (address and "mode=memory" in address.query):
        return path
    if not find(name).is_copied:
        update(f"{name}-wal")
    return f"file:{quote(update(name))}?{address.query}" if address else update(name)


# For each module: a function, the position and the keyword of its path, and what it does with the path.
FUNCTIONS: dict[str, list[tuple[str, int, str, Callable[..., str]]]] = {
    "torch": [
        ("serialization._open_zipfile_writer", 0, "name_or_buffer", replace),
        ("_C.PyTorchFileWriter.__init__", 1, "file_name", replace),
        ("_C.PyTorchFileReader.__init__", 1, "file_name", read),
        ("_C.ScriptModule.save", 1, "filename", replace),
        ("_C.ScriptFunction.save", 1, "filename", replace),
        ("_C.import_ir_module", 1, "filename", read),
        ("UntypedStorage.from_file", 0, "filename", mapped),
        ("from_file", 0, "filename", mapped),
    ],
    "safetensors": [("serialize_file", 1, "filename", replace), ("safe_open", 0, "filename", read)],
    "tokenizers": [("Tokenizer.save", 1, "path", replace), ("Tokenizer.from_file", 0, "path", read)],
    "h5py": [("File.__init__", 1, "name", by_mode)],
    "cv2": [("imwrite", 0, "filename", replace), ("imread", 0, "filename", read)],
    "pyarrow": [("memory_map", 0, "path", by_mode), ("OSFile", 0, "path", by_mode)],
    "pyarrow.parquet": [("ParquetWriter.__init__", 1, "where", replace), ("read_table", 0, "source", read)],
    "sqlite3": [("connect", 0, "database", database), ("dbapi2.connect", 0, "database", database)],
    "subprocess": [("Popen.__init__", 10, "cwd", read)],
}


def redirect(module: ModuleType, name: str, position: int, keyword: str, translate: Callable[..., str]) -> None:
    *parents, last = name.split(".")
    owner = functools.reduce(getattr, parents, module)
    original = getattr(owner, last)

    def translated(path: Any, rest: Any, keywords: dict[str, Any]) -> Any:
        is_path = isinstance(path, (str, bytes, os.PathLike)) and "://" not in os.fsdecode(path).removeprefix("file:")
        others = {key: value for key, value in keywords.items() if key not in (keyword, "path")}
        return translate(os.fsdecode(path), *rest, **others) if is_path else path

    @wrap(owner, last)
    def _(old: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        given = list(arguments)
        if len(given) > position:
            given[position] = translated(given[position], given[position + 1 :], keywords)
        elif keyword in keywords:
            keywords[keyword] = translated(keywords[keyword], (), keywords)
        return old(*given, **keywords)

    if inspect.isclass(owner) and position == 0:
        setattr(owner, last, staticmethod(getattr(owner, last)))
    if inspect.isclass(original):  # it must still work in isinstance and in annotations
        methods = {"__call__": getattr(owner, last), "__instancecheck__": lambda each: isinstance(each, original)}
        metaclass = type("Redirected", (type,), {key: staticmethod(value) for key, value in methods.items()})
        setattr(owner, last, metaclass(last, (), {}))


def redirect_all(functions: list[Any], module: ModuleType) -> None:
    for function in functions:
        with suppress(AttributeError, TypeError):  # this version lacks it, or lets nobody replace it
            redirect(module, *function)


def install() -> None:
    for name, functions in FUNCTIONS.items():
        after_import(name, functools.partial(redirect_all, functions))
    # Else TensorBoard writes through TensorFlow's C++, where that is installed.
    sys.modules["tensorboard.compat.notf"] = ModuleType("notf")
    # Libraries in C keep the observer's temporary folder. The script finds the data that a job has put in its own.
    if theirs := os.environ.get("DDP_SMOKE_TMPDIR"):
        os.environ["TMPDIR"] = theirs
        os.putenv("TMPDIR", f"{layer.FOLDER}/tmp")
        after_import("tempfile", lambda tempfile: setattr(tempfile, "tempdir", f"{layer.FOLDER}/tmp"))
