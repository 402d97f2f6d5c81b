"""A copy-on-write layer over the whole file system. It is all on disk, so every process of the command sees the same.

What the script writes to /a/b goes to COPIES/a/b. The copy of a real folder holds only what changed, and two marks:
the path of its original, and the names that were deleted from it. A real file is only ever opened for reading.
"""

from __future__ import annotations

import errno
import io
import os
import posix  # the functions of `os`, as they were
import stat
import sys
import threading
from contextlib import suppress
from typing import Any, NamedTuple

from ddp_smoke.observer import events

FOLDER = os.path.realpath(os.environ[events.FOLDER])
COPIES = f"{FOLDER}/files"
MARK = ".ddp-smoke-"  # listings leave out the names that begin so
ORIGINAL, DELETED = f"{MARK}original", f"{MARK}deleted"
MOST_LINKS = 40  # as in Linux


class Entry(NamedTuple):
    """A name in the file system that the script sees."""

    path: str  # absolute, and without links
    parent: Any
    copy: str  # where it is, or will be, in the layer
    is_copied: bool
    original: str | None  # the real file or folder that shows through
    mode: int  # 0 if nothing has this name


ROOT = Entry("/", None, COPIES, True, "/", stat.S_IFDIR)


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def mode_of(path: str) -> int:
    try:
        return posix.lstat(path).st_mode
    except FileNotFoundError:
        return 0


def as_seen(path: str) -> str:
    """The script's name for a place in the layer."""
    return path.removeprefix(COPIES) or "/" if f"{path}/".startswith(f"{COPIES}/") else path


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return posix.readlink(f"/proc/self/fd/{descriptor}")


def original_of(folder: str) -> str | None:
    with suppress(FileNotFoundError), io.FileIO(f"{folder}/{ORIGINAL}") as file:
        return os.fsdecode(file.readall())
    return None


def child(folder: Entry, name: str) -> Entry:
    if not stat.S_ISDIR(folder.mode):
        raise error(errno.ENOTDIR if folder.mode else errno.ENOENT)
    if name in (".", ".."):
        return folder.parent if name == ".." and folder.parent else folder
    path, copy = join(folder.path, name), join(folder.copy, name)
    if path == FOLDER:  # the observer's own files are written in place
        return Entry(path, folder, path, True, None, stat.S_IFDIR)
    if folder.is_copied and (mode := mode_of(copy)):
        return Entry(path, folder, copy, True, original_of(copy) if stat.S_ISDIR(mode) else None, mode)
    if folder.original is None or (folder.is_copied and mode_of(f"{folder.copy}/{DELETED}/{name}")):
        return Entry(path, folder, copy, False, None, 0)
    original = join(folder.original, name)
    mode = mode_of(original)
    return Entry(path, folder, copy, False, original if mode else None, mode)


def find(path: Any, dir_fd: int | None = None, follow_symlinks: bool = True) -> Entry:
    """Resolve a path or a descriptor as the kernel would, one name at a time."""
    text = path_of(path) if isinstance(path, int) else os.fsdecode(path)
    if not text:
        raise error(errno.ENOENT)
    if not text.startswith("/"):
        text = join(posix.getcwd() if dir_fd is None else path_of(dir_fd), text)
    names = list(filter(None, as_seen(text).split("/")))
    entry, links = ROOT, 0
    while names:
        entry = child(entry, names.pop(0))
        if not stat.S_ISLNK(entry.mode) or not (names or follow_symlinks or text.endswith("/")):
            continue
        target = as_seen(posix.readlink(readable(entry)))
        if entry.path.startswith("/proc/") and target.endswith(("]", " (deleted)")):  # a pipe, or a file with no name
            continue
        links += 1
        if links > MOST_LINKS:
            raise error(errno.ELOOP)
        names[:0] = filter(None, target.split("/"))
        entry = ROOT if target.startswith("/") else entry.parent
    return entry


def readable(entry: Entry) -> str:
    """Where to read it. A folder has a place from which `as_seen` leads back, since a process may work in it."""
    if stat.S_ISDIR(entry.mode) and entry.original != entry.path:
        return writable(entry)
    return entry.original or entry.copy


def writable(entry: Entry, keep_contents: bool = True) -> str:
    """Where to write it. If it exists, it is copied there first."""
    if entry.is_copied:
        return entry.copy
    writable(entry.parent)
    if entry.original:
        copy(entry.original, entry.copy, keep_contents)
    return entry.copy


def spare_name(beside: str) -> str:
    return f"{os.path.dirname(beside)}/{MARK}{os.getpid()}-{threading.get_ident()}-{os.urandom(4).hex()}"


def copy(original: str, target: str, keep_contents: bool = True) -> None:
    """The copy appears whole. Of several processes that make it, the first wins."""
    status, draft = posix.lstat(original), spare_name(target)
    if stat.S_ISLNK(status.st_mode):
        with suppress(FileExistsError):
            posix.symlink(posix.readlink(original), target)
    elif stat.S_ISDIR(status.st_mode):
        posix.mkdir(draft)
        posix.mkdir(f"{draft}/{DELETED}")
        with io.FileIO(f"{draft}/{ORIGINAL}", "x") as file:
            file.write(os.fsencode(original))
        try:
            posix.rename(draft, target)
        except OSError:
            if not mode_of(target):
                raise
    elif stat.S_ISREG(status.st_mode):
        copy_contents(original, draft, status.st_size if keep_contents else 0)
        posix.chmod(draft, stat.S_IMODE(status.st_mode))
        posix.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
        with suppress(FileExistsError):
            posix.link(draft, target)
        posix.unlink(draft)
    else:
        raise PermissionError(errno.EACCES, "smoke lets the script change only files, folders and links")


def copy_contents(original: str, target: str, size: int) -> None:
    disk = posix.statvfs(FOLDER)
    if size > disk.f_bavail * disk.f_frsize / 2:
        raise OSError(errno.ENOSPC, "smoke needs a copy of this file. Set TMPDIR to a folder with more free space")
    with io.BufferedWriter(io.FileIO(target, "x")) as writer, io.FileIO(original) as reader:
        while size and (block := reader.read(2**20)):
            writer.write(block)


def listing(folder: Entry) -> list[os.DirEntry[str]]:
    if not stat.S_ISDIR(folder.mode):
        raise error(errno.ENOTDIR if folder.mode else errno.ENOENT)
    found = {each.name: each for each in posix.scandir(folder.original)} if folder.original else {}
    if folder.is_copied and folder.original:
        for name in posix.listdir(f"{folder.copy}/{DELETED}"):
            found.pop(name, None)
    if folder.is_copied:
        found.update({each.name: each for each in posix.scandir(folder.copy) if not each.name.startswith(MARK)})
    return list(found.values())


def hide_original(entry: Entry) -> None:
    if entry.parent.original:
        io.FileIO(f"{writable(entry.parent)}/{DELETED}/{os.path.basename(entry.path)}", "a").close()


def remove(entry: Entry, is_folder: bool) -> None:
    if not entry.mode:
        raise error(errno.ENOENT)
    if stat.S_ISDIR(entry.mode) != is_folder:
        raise error(errno.ENOTDIR if is_folder else errno.EISDIR)
    if is_folder and listing(entry):
        raise error(errno.ENOTEMPTY)
    hide_original(entry)
    if entry.is_copied and is_folder:
        posix.rename(entry.copy, spare_name(entry.copy))  # it may still hold marks
    elif entry.is_copied:
        posix.unlink(entry.copy)


def rename(source: Entry, target: Entry) -> None:
    if not source.mode:
        raise error(errno.ENOENT)
    if source.path == target.path:
        return
    if target.path.startswith(f"{source.path}/"):
        raise error(errno.EINVAL)
    is_folder = stat.S_ISDIR(source.mode)
    if target.mode and (is_folder or stat.S_ISDIR(target.mode)):
        remove(target, is_folder)
    writable(source)
    writable(target.parent)
    hide_original(source)
    try:
        posix.rename(source.copy, target.copy)
    except OSError as failure:
        if failure.errno != errno.EXDEV or is_folder:  # before Linux 5.19, Landlock lets nothing move between folders
            raise
        draft = spare_name(target.copy)
        copy(source.copy, draft)
        posix.rename(draft, target.copy)
        posix.unlink(source.copy)
