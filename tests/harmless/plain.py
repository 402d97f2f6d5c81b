"""Changes the folder that test_harmless.py makes in many ways, without torch, and checks what it reads back."""

import errno
import fcntl
import glob
import gzip
import importlib
import logging.handlers
import multiprocessing
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path


def fails(number, function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        assert error.errno == number, error
        return error
    raise AssertionError(f"{function} succeeded")


def text(path):
    return Path(path).read_text()


def writing():
    with open("log.txt", "a") as file:
        file.write(" more")
    assert (file.name, text("log.txt"), os.path.getsize("log.txt")) == ("log.txt", "log more", 8)
    with open("log.txt", "r+b", buffering=0) as file:
        file.write(b"L")
    os.truncate("log.txt", 5)
    assert text("log.txt") == "Log m"
    Path("runs/last.pt").write_text("new")
    assert text("runs/old/../last.pt") == text(os.path.abspath("runs/last.pt")) == "new"
    with open(b"runs/\xff", "w"):
        assert b"\xff" in os.listdir(b"runs")
    with open(os.devnull, "w") as file:
        file.write("nothing")
    assert fails(errno.EEXIST, open, "runs/best.pt", "x").filename == "runs/best.pt"
    assert fails(errno.ENOENT, open, "nowhere/file", "w").filename == "nowhere/file"
    fails(errno.EISDIR, open, "runs", "w")
    assert text("runs/best.pt") == "best"


def deleting():
    os.remove("runs/best.pt")
    assert not os.path.exists("runs/best.pt") and not os.access("runs/best.pt", os.R_OK)
    fails(errno.ENOENT, os.remove, "runs/best.pt")
    fails(errno.ENOTEMPTY, os.rmdir, "runs")
    with open("runs/best.pt", "a") as file:
        file.write("again")
    assert text("runs/best.pt") == "again"
    shutil.rmtree("runs")
    assert "runs" not in os.listdir()
    fails(errno.ENOENT, os.listdir, "runs/old")
    os.makedirs("runs/old")
    assert os.listdir("runs") == ["old"] and os.listdir("runs/old") == []
    Path("log.txt").unlink()
    Path("empty").rmdir()
    assert sorted(os.listdir(".")) == ["helper.py", "latest", "runs", "shortcut", "study.db"]


def renaming():
    Path("runs/last.tmp").write_text("newer")
    os.replace("runs/last.pt", "runs/best.pt")
    os.rename("runs/last.tmp", "runs/last.pt")
    os.remove("runs/old/1.pt")
    shutil.move("runs", "backup")
    found = {str(path): text(path) for path in Path("backup").rglob("*.pt")}
    assert found == {"backup/best.pt": "last", "backup/last.pt": "newer", "backup/old/2.pt": "two"}
    assert not Path("runs").exists()
    fails(errno.ENOTEMPTY, os.rename, "empty", "backup")
    fails(errno.EISDIR, os.rename, "log.txt", "empty")
    os.rename("backup/old", "empty")
    assert glob.glob("*/2.pt") == ["empty/2.pt"]
    shutil.rmtree("empty")
    assert [(folder, sorted(names)) for folder, _, names in os.walk("backup")] == [("backup", ["best.pt", "last.pt"])]


def links():
    Path("latest").write_text("through a link")
    assert text("runs/last.pt") == text("shortcut/last.pt") == "through a link"
    os.remove("latest")
    os.symlink(os.path.abspath("runs/best.pt"), "latest")
    with open("latest", "a") as file:
        file.write("!")
    assert text("runs/best.pt") == "best!" and os.path.realpath("latest") == os.path.abspath("runs/best.pt")
    os.link("log.txt", "runs/same.txt")
    Path("runs/same.txt").write_text("hard")
    assert text("log.txt") == "hard"
    os.remove("shortcut/old/1.pt")
    assert os.listdir("runs/old") == ["2.pt"]
    with tempfile.TemporaryDirectory() as folder:
        os.symlink(os.path.abspath("runs"), f"{folder}/link")
        Path(folder, "link/old/2.pt").write_text("from the temporary folder")
    assert text("runs/old/2.pt") == "from the temporary folder"
    os.symlink("loop", "loop")
    fails(errno.ELOOP, open, "loop", "w")


def attributes():
    os.chmod("log.txt", 0o600)
    os.utime("log.txt", (5, 7))
    shutil.copy2("log.txt", "runs/best.pt")
    assert (os.stat("runs/best.pt").st_mode & 0o777, os.stat("runs/best.pt").st_mtime) == (0o600, 7)
    with open("runs/last.pt") as file:
        os.fchmod(file.fileno(), 0o640)
        os.utime(file.fileno(), (1, 2))
    assert os.stat("runs/last.pt").st_mtime == 2
    Path("helper.py").touch()
    os.chmod("empty", 0o700)
    shutil.copytree("runs", "empty", dirs_exist_ok=True)
    assert text("empty/old/1.pt") == "one"


def working_folders():
    start = os.getcwd()
    os.makedirs("outputs/today")
    os.chdir("outputs/today")
    Path("config.yaml").write_text("x")
    assert os.getcwd() == f"{start}/outputs/today" and text(f"{start}/outputs/today/config.yaml") == "x"
    assert text("../../log.txt") == "log" and sorted(os.listdir("../../runs/old")) == ["1.pt", "2.pt"]
    os.chdir(start)
    subprocess.run([sys.executable, "-c", "open('config.yaml', 'a').write('y')"], cwd="outputs/today", check=True)
    assert text("outputs/today/config.yaml") == "xy"
    runs = os.open("runs", os.O_RDONLY)
    os.unlink("best.pt", dir_fd=runs)
    os.rename("last.pt", "first.pt", src_dir_fd=runs, dst_dir_fd=runs)
    os.fsync(runs)
    assert sorted(os.listdir(runs)) == ["first.pt", "old"]
    assert os.system("mkdir -p made/by/shell") == 0 and os.path.isdir("made/by/shell")


def add_one(_):
    with open("runs/count.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        Path("runs/old/1.pt").write_text(text("runs/old/1.pt") + "+")
    with open("log.txt", "a") as file:
        file.write("+")


def other_processes():
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        pool.map(add_one, range(30), chunksize=1)
        pool.map(os.remove, ["runs/best.pt"])
    assert text("runs/old/1.pt") == "one" + "+" * 30 and text("log.txt") == "log" + "+" * 30
    assert not os.path.exists("runs/best.pt") and pickle.loads(pickle.dumps(open)) is open


def standard_library():
    handler = logging.handlers.RotatingFileHandler("log.txt", maxBytes=5, backupCount=1)
    handler.emit(logging.makeLogRecord({"msg": "hello"}))
    assert (text("log.txt.1"), text("log.txt")) == ("log", "hello\n")
    with tempfile.NamedTemporaryFile(dir="runs") as file:
        assert os.path.basename(file.name) in os.listdir("runs")
    with tempfile.TemporaryFile(dir="runs"), gzip.open("runs/last.pt", "wt") as file:
        file.write("packed")
    with tarfile.open(shutil.make_archive("runs", "tar", "runs")) as archive:
        archive.extractall("empty")
    assert gzip.decompress(Path("empty/last.pt").read_bytes()) == b"packed"
    with zipfile.ZipFile("runs/best.pt", "w") as archive:
        archive.write("log.txt")
    assert zipfile.ZipFile("runs/best.pt").read("log.txt") == b"hello\n"
    with sqlite3.connect("study.db") as database:
        database.execute("insert into trials values (2)")
    assert sqlite3.connect("file:study.db?mode=ro", uri=True).execute("select * from trials").fetchall() == [(1,), (2,)]


def imports_and_caches():
    cache = Path.home() / ".cache" / "modules"
    (cache / "remote").mkdir(parents=True)
    (cache / "remote" / "__init__.py").write_text("")
    (cache / "remote" / "model.py").write_text("from helper import VALUE")
    sys.path += [str(cache), os.getcwd()]
    assert importlib.import_module("remote.model").VALUE == 3


if __name__ == "__main__":
    globals()[sys.argv[1]]()
