"""Starting the command so that it can change no file, and leaves no process."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ddp_smoke.observer import landlock

START_GUARD = "import sys; sys.path.append(sys.argv[1]); import ddp_smoke.observer.guard as g; g.main(*sys.argv[2:])"
CHANGE_ATTRIBUTES = "chgrp chmod chown touch".split()  # Landlock does not cover modes, owners and times
CHANGE_FILES = "cp dd install ln mv rm rmdir shred truncate unlink".split()
# These act on another machine or through a daemon, where nothing is protected.
ACT_ELSEWHERE = "aws bsub docker gsutil kubectl pdsh qsub rclone rsync salloc sbatch scancel scp srun ssh tmux".split()
REFUSE = 'echo "${0##*/}: Permission denied: smoke cannot keep this program from changing your files" >&2; exit 1'
START_PYTHON = "accelerate python python3 torchrun".split()
# A shell script often sets PYTHONPATH anew, which would take away the layer and the observer.
KEEP_OBSERVING = """
program=$(PATH=${{PATH##*{stand_ins}:}}; command -v "${{0##*/}}") && [ "$program" != "$0" ] || exit 127
PYTHONPATH={boot}${{PYTHONPATH:+:$PYTHONPATH}} exec "$program" "$@"
"""
MAKE_FOLDERS = """
import os, sys
assert "ddp_smoke.observer.inside.layer" in sys.modules, "mkdir: Permission denied"
for word in sys.argv[1:]:
    if not word.startswith("-"):
        os.makedirs(word, exist_ok=True)
"""


def landlock_version() -> int:
    """The variable lets a test act as an older system."""
    return min(landlock.version(), int(os.environ.get("DDP_SMOKE_LANDLOCK", sys.maxsize)))


def stand_ins(folder: Path) -> dict[str, str]:
    """Shell scripts that take the place of programs. Scripts often need `mkdir` and `tee` to succeed."""
    refused = filter(shutil.which, ACT_ELSEWHERE + CHANGE_ATTRIBUTES + ([] if landlock_version() else CHANGE_FILES))
    mkdir = shlex.join([sys.executable, "-c", MAKE_FOLDERS])
    boot = Path(__file__).with_name("boot")
    observed = KEEP_OBSERVING.format(stand_ins=shlex.quote(str(folder)), boot=shlex.quote(str(boot)))
    return {
        **dict.fromkeys(refused, REFUSE),
        **dict.fromkeys(filter(shutil.which, START_PYTHON), observed),
        "mkdir": f'exec {mkdir} "$@"',
        "tee": "exec cat",
    }


def environment(env: Mapping[str, str], folder: Path) -> dict[str, str]:
    for name in ("tmp", "bin"):
        (folder / name).mkdir(exist_ok=True)
    for name, script in stand_ins(folder / "bin").items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / "bin" / name).chmod(0o755)
    return {
        **env,
        **({} if landlock_version() else {"SHELLOPTS": "noclobber"}),  # bash's `>` then replaces no file
        "PATH": f"{folder / 'bin'}{os.pathsep}{env.get('PATH', os.defpath)}",
        "TMPDIR": str(folder / "tmp"),
        "DDP_SMOKE_TMPDIR": env.get("TMPDIR", ""),
        "PYTHONDONTWRITEBYTECODE": "1",  # what is already compiled is still read
    }


@contextmanager
def started(command: list[str], env: Mapping[str, str], folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Its output goes to `folder`/output, and the process has its exit status. On leaving, no process of it lives."""
    if os.name != "posix":
        sys.exit("smoke cannot protect your files on Windows. Run it in WSL.")
    if os.path.basename(command[0]) in ACT_ELSEWHERE:  # a full path would miss its stand-in
        command = [os.path.basename(command[0]), *command[1:]]
    folder = folder.resolve()
    guard = [sys.executable, "-I", "-S", "-B", "-c", START_GUARD, str(Path(__file__).parents[2])]
    words = [*guard, str(folder), str(landlock_version()), str(os.getpid()), *command]
    env = environment(env, folder)
    with (
        (folder / "output").open("ab") as output,
        subprocess.Popen(
            words, env=env, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        ) as process,
    ):
        try:
            yield process
        finally:
            process.communicate()
