"""Python's own file functions go through the layer. pathlib, shutil, tempfile, glob and most libraries call these."""

from __future__ import annotations

import builtins
import errno
import functools
import importlib.machinery
import io
import os
import posix
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ddp_smoke.observer.inside import layer, writes
from ddp_smoke.observer.inside.layer import Entry, find, readable, writable
from ddp_smoke.observer.inside.patching import wrap

Function = Callable[..., Any]
READING = "stat lstat access readlink statvfs pathconf getxattr listxattr chdir"
CHANGING = "chmod lchmod chown lchown chflags lchflags utime truncate setxattr removexattr"
NOT_FOLLOWING = "lstat readlink lchmod lchown lchflags".split()


class Replacement:
    """Like a built-in function, it does not bind as a method, pickles by name, and puts the caller's path in errors."""

    def __init__(self, owner: Any, name: str, new: Function) -> None:
        self.old, self.new = getattr(owner, name), new
        functools.update_wrapper(self, self.old)
        self.__module__, self.name = owner.__name__, name

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return self.new(self.old, *arguments, **keywords)
        except OSError as failure:
            if arguments and isinstance(arguments[0], (str, bytes, os.PathLike)):
                failure.filename = os.fspath(arguments[0])
            raise

    def __reduce__(self) -> str:
        return self.name


def read(old: Function, path: Any, *rest: Any, dir_fd: int | None = None, **keywords: Any) -> Any:
    if isinstance(path, int):
        return old(path, *rest, **keywords)
    try:
        place = readable(find(path, dir_fd, keywords.get("follow_symlinks", old.__name__ not in NOT_FOLLOWING)))
    except OSError:
        if old is posix.access:
            return False
        raise
    return old(os.fsencode(place) if isinstance(path, bytes) else place, *rest, **keywords)


def change(old: Function, path: Any, *rest: Any, dir_fd: int | None = None, **keywords: Any) -> Any:
    """A descriptor that was opened for reading is of the real file, and is enough to change its mode or times."""
    if isinstance(path, int) and not writes.is_of_a_real_file(path):
        return old(path, *rest, **keywords)
    entry = find(path, dir_fd, keywords.get("follow_symlinks", old.__name__ not in NOT_FOLLOWING))
    return old(writable(entry), *rest, **keywords)


def unused(path: Any, dir_fd: int | None) -> str:
    entry = find(path, dir_fd, follow_symlinks=False)
    if entry.mode:
        raise layer.error(errno.EEXIST)
    return writable(entry)


def create(old: Function, path: Any, *rest: Any, dir_fd: int | None = None, **keywords: Any) -> Any:
    return old(unused(path, dir_fd), *rest, **keywords)


def symlink(old: Function, src: Any, dst: Any, target_is_directory: bool = False, dir_fd: int | None = None) -> None:
    old(src, unused(dst, dir_fd))


def link(old: Function, src: Any, dst: Any, src_dir_fd: Any = None, dst_dir_fd: Any = None, **keywords: Any) -> None:
    source = find(src, src_dir_fd, keywords.get("follow_symlinks", True))
    old(writable(source), unused(dst, dst_dir_fd), **keywords)


def rename(old: Function, src: Any, dst: Any, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
    layer.rename(find(src, src_dir_fd, follow_symlinks=False), find(dst, dst_dir_fd, follow_symlinks=False))


def remove(old: Function, path: Any, dir_fd: int | None = None) -> None:
    layer.remove(find(path, dir_fd, follow_symlinks=False), is_folder=old is posix.rmdir)


def open_descriptor(old: Function, path: Any, flags: int, mode: int = 0o777, dir_fd: int | None = None) -> int:
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return old(unused(path, dir_fd), flags, mode)
    entry = find(path, dir_fd, follow_symlinks=not flags & os.O_NOFOLLOW)
    if not flags & writes.WRITE_FLAGS or writes.is_device(entry.original or ""):
        return old(readable(entry), flags, mode)
    descriptor = old(writable(entry, keep_contents=not flags & os.O_TRUNC), flags, mode)
    if flags & (os.O_TRUNC | os.O_APPEND):
        writes.record(entry, replaces=bool(flags & os.O_TRUNC))
    return descriptor


def open_file(old: Function, file: Any, *rest: Any, opener: Function | None = None, **keywords: Any) -> Any:
    if isinstance(file, int):
        return old(file, *rest, **keywords)
    name = os.fspath(file)
    open_name = opener or functools.partial(os.open, mode=0o666)
    # The opener decides what is opened. The audit hook sees only the first argument, and would refuse a real path.
    opened = old(os.devnull, *rest, opener=lambda _, flags: open_name(name, flags), **keywords)
    buffer: Any = getattr(opened, "buffer", opened)
    getattr(buffer, "raw", buffer).name = name
    return opened


class DirEntry:
    """An os.DirEntry with the path that the script expects."""

    def __init__(self, found: os.DirEntry[str], folder: Entry, given: Any) -> None:
        self.found, self.absolute = found, layer.join(folder.path, found.name)
        self.name = os.fsencode(found.name) if isinstance(given, bytes) else found.name
        self.path = self.name if isinstance(given, int) else os.path.join(given, self.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.found, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.absolute, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return follow_symlinks and os.path.isdir(self.absolute) if self.is_symlink() else self.found.is_dir()

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return follow_symlinks and os.path.isfile(self.absolute) if self.is_symlink() else self.found.is_file()


class Scan:
    def __init__(self, entries: list[DirEntry]) -> None:
        self.entries = iter(entries)

    def __iter__(self) -> Iterator[DirEntry]:
        return self

    def __next__(self) -> DirEntry:
        return next(self.entries)

    def __enter__(self) -> Scan:
        return self

    def close(self, *_: Any) -> None:
        pass

    __exit__ = close


def is_really_at(folder: Entry, path: Any) -> bool:
    try:
        return bool(folder.original) and os.path.samestat(posix.stat(path), posix.stat(readable(folder)))
    except OSError:
        return False


def scan(old: Function, path: Any = None) -> Any:
    """os.scandir and os.listdir. A real folder in which nothing changed is listed at full speed."""
    given = "." if path is None else path
    folder = find(given)
    if not folder.is_copied and is_really_at(folder, given):
        return old(path)
    entries = [DirEntry(each, folder, given) for each in layer.listing(folder)]
    return Scan(entries) if old is posix.scandir else [each.name for each in entries]


def working_folder(old: Function) -> Any:
    path = layer.as_seen(posix.getcwd())
    return path if old is posix.getcwd else os.fsencode(path)


def replace_functions() -> None:
    table: list[tuple[Function, str]] = [
        (read, READING),
        (change, CHANGING),
        (create, "mkdir mkfifo mknod"),
        (symlink, "symlink"),
        (link, "link"),
        (rename, "rename replace"),
        (remove, "remove unlink rmdir"),
        (open_descriptor, "open"),
        (scan, "scandir listdir"),
        (working_folder, "getcwd getcwdb"),
    ]
    new = {name: Replacement(os, name, each) for each, names in table for name in names.split() if hasattr(os, name)}
    vars(os).update(new, fchmod=new["chmod"], fchown=new["chown"])
    by_old = {each.old: each for each in [*new.values(), Replacement(io, "open", open_file)]}
    builtins.open = io.open = by_old[io.open]
    for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        functions.update([by_old[old] for old in functions if old in by_old])
    # In some versions of Python, classes of these two keep the functions that they saw when they were imported.
    modules = [sys.modules[name] for name in ("pathlib", "glob") if name in sys.modules]
    for owner in [each for module in modules for each in vars(module).values() if isinstance(each, type)]:
        for name in vars(owner).keys() & {*new}:
            if getattr(owner, name) in by_old:
                setattr(owner, name, by_old[getattr(owner, name)])


class WrittenModules:
    """The last resort of `import`, which lists folders without `os`. Hugging Face's remote code needs it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        searched = [each or "." for each in (sys.path if path is None else path) if isinstance(each, str)]
        folders = map(find, filter(os.path.isdir, searched))
        return importlib.machinery.PathFinder.find_spec(name, [each.copy for each in folders if each.is_copied])


def install() -> None:
    os.makedirs(layer.COPIES + "/" + layer.DELETED, exist_ok=True)
    writes.install()
    replace_functions()
    sys.meta_path.append(WrittenModules())

    @wrap(importlib.machinery.SourceFileLoader, "get_data")
    def _(get_data: Function, loader: Any, path: str) -> bytes:
        return get_data(loader, readable(find(path)))
