"""The docs say what the code does."""

import inspect
import os
import re
import shlex
import sys
import textwrap
from dataclasses import fields

import jinja2
import pytest
from conftest import generate
from processes import EXAMPLES, ROOT, Job, command

from ddp_extras.settings import MAY_CHANGE_ON_RESUME as RARE_AND_FREE
from train import MAY_CHANGE_ON_RESUME, OF_THE_MACHINE, TASK_FUNCTIONS, Config

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def page(name):
    return (ROOT / "docs" / name).read_text()


@pytest.mark.parametrize("page", [p for p in PAGES if p.parent != ROOT and blocks(p, "sh")], ids=lambda page: page.name)
def test_the_shell_commands_of_a_page_run_in_a_generated_project(page, tmp_path):
    project = generate(tmp_path, task="tensor")
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "python":
            Job(project / words[0], words[1:], [{}], project).succeeded()
        else:
            path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
            command(program, *words, cwd=project, env={"PATH": path, "MAKEFLAGS": ""})


def test_the_readmes_commands_are_targets_of_the_makefiles():
    targets = re.findall(r"^make (\w+)", "".join(blocks(ROOT / "README.md", "sh")), re.MULTILINE)
    assert targets == ["demo", "test"]
    assert (
        "train PYTHON" in command("make", "--dry-run", "--old-file=.venv/ready", "MAKE=true", *targets, cwd=ROOT).stdout
    )


@pytest.mark.quick
def test_the_settings_table_is_the_codes():
    rows = re.findall(r"^\| `--([\w-]+)` \| (\S+) \| (.*?)(?:: `.*)? \| (yes|) \|$", page("settings.md"), re.MULTILINE)
    source = "".join(map(inspect.getsource, Config.__mro__[:-1]))
    helps = dict(re.findall(r"^    (\w+): .*  # (.*)", source, re.MULTILINE))
    free = [
        *MAY_CHANGE_ON_RESUME,
        *RARE_AND_FREE,
        *OF_THE_MACHINE,
        *(f.name for f in fields(Config) if "Path" in f.type),
    ]
    assert sorted(rows) == sorted(
        (f.name.replace("_", "-"), str(f.default).lower(), helps[f.name], "yes" * (f.name in free))
        for f in fields(Config)
    )


@pytest.mark.quick
def test_every_name_of_a_task_is_documented_in_both_manuals():
    for text in (page("tasks.md"), (EXAMPLES.parent / "README.md").read_text()):
        assert [name for name in [*TASK_FUNCTIONS, "Options", "context"] if f"`{name}" not in text] == []


@pytest.mark.quick
def test_the_readme_shows_the_loop_as_it_stands_in_the_source():
    shown, source = blocks(ROOT / "README.md", "python"), (EXAMPLES.parent / "train.py").read_text()
    assert all(word in "".join(shown) for word in ("zero_grad", "no_sync", "backward", "scaler.step"))
    source += (ROOT / "docs" / "recipes" / "porting" / "pieces.py").read_text()
    assert [block for block in shown if not any(textwrap.indent(block, " " * n) in source for n in (0, 4, 12))] == []


@pytest.mark.quick
@pytest.mark.parametrize("address", ["gh:org/name", "https://github.com/org/name.git", "/home/private/name"])
def test_a_projects_readme_links_to_the_docs_where_the_template_is_hosted(address):
    template = jinja2.Template((EXAMPLES.parent / "README.md").read_text())
    text = template.render(cookiecutter={"task": "blank", "_template": address})
    linked = re.findall(r"\(https://github.com/org/name/blob/HEAD/docs/(.*?)\)", text)
    assert "private" not in text and bool(linked) == ("org" in address) and all(map(page, linked))


def test_python_in_the_docs_is_from_recipes_that_are_tested():
    recipes = "".join(path.read_text() for path in (ROOT / "docs" / "recipes").rglob("*.py"))
    shown = [block for each in PAGES if each.name != "README.md" for block in blocks(each, "python")]
    assert shown and [block for block in shown if block not in recipes] == []


def test_the_messages_in_troubleshooting_are_the_codes(project):
    cells = re.findall(r"^\| (`.*?`) \|", page("troubleshooting.md"), re.MULTILINE)
    texts = re.findall("`(.*?)`", " ".join(cells))
    source = "".join(path.read_text() for path in [project / "train.py", *project.glob("ddp_extras/*.py")])
    assert len(texts) > 15 and [text for text in texts if text not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.quick
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (file or page.name)).read_text(errors="replace")  # it may be a picture
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
