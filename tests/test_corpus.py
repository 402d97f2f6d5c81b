"""The scripts in tests/corpus are examined, and get the findings that are marked in them, and no other FAIL.

The first line of a script's docstring is its command. A fault is marked on its line, as `# FAIL: words of the finding`
or `# note: words`. Scripts whose docstring says `In the suite.` run here, and all run in the soak.
"""

import ast
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from processes import EXAMPLES, ROOT, command, free_port

CORPUS = ROOT / "tests" / "corpus"
MAIN = f"import sys; sys.path.append({str(EXAMPLES.parent)!r}); from ddp_smoke.observer.command import main; main()"
MARK = re.compile(r"# (FAIL|note): (.+?)\s*(?=# FAIL: |# note: |# noqa|$)")


def docstring(script):
    return ast.get_docstring(ast.parse(script.read_text())) or ""


def name_of(script):
    return f"{script.parent.name}/{script.stem}"


SCRIPTS = [script for script in sorted(CORPUS.glob("*/*.py")) if f" {script.name}" in docstring(script).split("\n")[0]]


def examine(*words, cwd, env=None):
    """Run the observer with these arguments, to its end. Tests that run at the same time get different ports."""
    port = free_port()
    own = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    words = [*map(str, words)]
    if "torchrun" in words and not any(re.match("--(standalone|master.port|rdzv)", word) for word in words):
        words.insert(words.index("torchrun") + 1, f"--master-port={port}")
    return command(sys.executable, "-B", "-c", MAIN, *words, cwd=cwd, env=own | (env or {}), check=False)


def findings_in(output):
    """Each with its verdict first, and on one line."""
    return [" ".join(text.split()) for text in re.findall(r"^(?:FAIL|note) .*\n(?:      .*\n)*", output, re.MULTILINE)]


def check_script(script, folder):
    """The marks are removed from the copy that runs, since a finding quotes its line."""
    shutil.copytree(script.parent, folder, dirs_exist_ok=True)
    lines = script.read_text().splitlines()
    (folder / script.name).write_text("".join(MARK.sub("", line) + "\n" for line in lines))
    marks = [(number, *mark) for number, line in enumerate(lines, 1) for mark in MARK.findall(line)]
    words = shlex.split(docstring(script).splitlines()[0])
    done = examine(*(words if "--" in words and words[0].startswith("--") else ["--", *words]), cwd=folder)
    found, marked = findings_in(done.stdout), set()
    for number, verdict, text in marks:
        here = [each for each in found if each.startswith(verdict) and f"{script.name}:{number}:" in each]
        matching = {each for each in here if text in each}
        assert matching, f"no {verdict} at line {number} with {text!r}:\n{done.stdout}"
        marked |= matching
    assert not [each for each in found if each.startswith("FAIL") and each not in marked], done.stdout
    assert done.returncode == any(verdict == "FAIL" for _, verdict, _ in marks), done.stdout


@pytest.mark.parametrize("script", [each for each in SCRIPTS if "In the suite." in docstring(each)], ids=name_of)
def test_a_script_gets_its_marked_findings_and_no_other_fail(script, tmp_path):
    check_script(script, tmp_path)
