"""Pick the task, and for the single-file layout fold engine/ into train.py. Runs in the new project's folder."""

from __future__ import annotations

import ast
import json
import re
import shutil
import sys
from collections import defaultdict
from pathlib import Path

TASK = "{{ cookiecutter.task }}"
LAYOUT = "{{ cookiecutter.layout }}"
NEIGHBOURS = r""" {{ cookiecutter._neighbours | tojson }} """
ENGINE_USERS = ["predict.py", "predictions.py", "doctor.py", "smoke.py", "checks/*.py"]
OWN_MODULES = ("checks", "predict", "predictions", "train")
MAIN_GUARD = 'if __name__ == "__main__":'
WIDTH = 120
DIVIDER = f"""# {"=" * (WIDTH - 2)}
# The recipe ends here. The rest is the library that it calls, which you need not read.
# {"=" * (WIDTH - 2)}
# ruff: noqa: E402"""

Imports = dict[str, set[str]]  # "import" or "from x import" -> names


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def write(path: Path, text: str) -> None:
    path.write_bytes(text.encode())


def pick_task() -> None:
    """Move the chosen example up, and drop the others. A task or settings file of the user's is never replaced."""
    neighbours = json.loads(NEIGHBOURS)
    chosen = {f"{TASK}.py": "task.py", f"{TASK}.yaml": "config.yaml"}
    for source, target in (chosen | {f"{name}.py": f"{name}.py" for name in neighbours[TASK]}).items():
        if Path(target).exists():
            print(f"Kept your {target}.")
        else:
            shutil.copy(Path("tasks", source), target)
    for task, names in neighbours.items():
        for source in (f"{task}.py", f"{task}.yaml", *(f"{name}.py" for name in names)):
            Path("tasks", source).unlink(missing_ok=True)


def take_imports(source: str, imports: Imports) -> tuple[str, str]:
    """Add a module's leading imports to `imports`. Return its docstring and the text after them."""
    docstring, *statements = ast.parse(source).body
    lines, end = source.splitlines(keepends=True), docstring.end_lineno
    for node in statements:
        if not isinstance(node, (ast.Import, ast.ImportFrom)):  # noqa: UP038, RUF100
            break
        head = f"from {node.module} import" if isinstance(node, ast.ImportFrom) else "import"
        imports[re.sub(r"^from engine\.[\w.]+", "from train", head)] |= {ast.unparse(name) for name in node.names}
        end = node.end_lineno
    return "".join(lines[: docstring.end_lineno]).rstrip(), "".join(lines[end:]).strip("\n")


def import_section(package: str) -> int:
    """As ruff sorts them: the future, the standard library, other packages, the project."""
    if package == "__future__":
        return 0
    if package in sys.stdlib_module_names:
        return 1
    return 3 if package in OWN_MODULES else 2


def format_imports(imports: Imports) -> str:
    sections: dict[int, list[tuple[bool, str, str]]] = defaultdict(list)
    for head, names in imports.items():
        if head == "import":
            entries = [(False, name, f"import {name}") for name in names]
        else:
            ordered = sorted(names, key=lambda name: (not name.isupper(), not name[0].isupper(), name.lower()))
            line = f"{head} {', '.join(ordered)}"
            wrapped = f"{head} (\n" + "".join(f"    {name},\n" for name in ordered) + ")"
            entries = [(True, head.split()[1], line if len(line) <= WIDTH else wrapped)]
        for entry in entries:
            sections[import_section(re.split(r"[. ]", entry[1])[0])].append(entry)
    return "\n\n".join("\n".join(line for *_, line in sorted(sections[key])) for key in sorted(sections))


def defined_names(body: str) -> list[str]:
    names = []
    for node in ast.parse(body).body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        names += [getattr(target, "id", None) or getattr(target, "name", "") for target in targets]
    return [name for name in names if name]


def as_heading(name: str, docstring: str) -> str:
    first, *rest = ast.literal_eval(docstring).strip().splitlines()
    rule = f"# --- {name} ".ljust(WIDTH, "-")
    return "\n".join([rule, *(f"# {line}".rstrip() for line in (first, *rest))])


def fold(script: str, modules: dict[str, str]) -> str:
    """One file: the recipe with its own imports, a divider, the library's imports and modules, and the main guard."""
    recipe_imports: Imports = defaultdict(set)
    docstring, body = take_imports(script, recipe_imports)
    recipe, guard = body.split(MAIN_GUARD)
    imports: Imports = defaultdict(set)
    sections = {}
    for name, source in modules.items():
        heading, body = take_imports(source, imports)
        sections[name] = f"{as_heading(name, heading)}\n\n\n{body}"
    recipe_imports.pop("from train import", None)
    imports.pop("from train import", None)
    imported = [name for names in (*imports.values(), *recipe_imports.values()) for name in names]
    refuse_clashes({"train.py": recipe, **sections}, imported)
    new_imports = {head: names - recipe_imports.get(head, set()) for head, names in imports.items()}
    library_imports = format_imports({head: names for head, names in new_imports.items() if names})
    parts = [f"{docstring}\n\n{format_imports(recipe_imports)}", recipe.rstrip(), f"{DIVIDER}\n\n{library_imports}"]
    return "\n\n\n".join(parts) + "\n\n" + "\n\n\n".join([*sections.values(), MAIN_GUARD + guard]) + "\n"


def refuse_clashes(sections: dict[str, str], imported: list[str]) -> None:
    owners = {name.split()[-1]: "an import" for name in imported}
    for file, text in sections.items():
        for name in defined_names(text):
            if owners.setdefault(name, file) != file:
                sys.exit(f"Cannot fold the engine: both {owners[name]} and {file} define '{name}'.")


def fold_engine() -> None:
    listing = Path("engine/__init__.py")
    files = {name: Path(f"engine/{name}.py") for name in re.findall(r'^    "([\w/]+)",$', read(listing), re.MULTILINE)}
    if "from engine." in read(Path("train.py")):  # not so if cookiecutter was told to skip existing files
        write(Path("train.py"), fold(read(Path("train.py")), {name: read(file) for name, file in files.items()}))
    for path in (path for pattern in ENGINE_USERS for path in Path().glob(pattern) if "from engine." in read(path)):
        imports: Imports = defaultdict(set)
        docstring, body = take_imports(read(path), imports)
        gap = "\n\n\n" if body.startswith(("def ", "class ", "@")) else "\n\n"
        write(path, f"{docstring}\n\n{format_imports(imports)}{gap}{body}\n")
    for file in [listing, *files.values()]:
        file.unlink()


def main() -> None:
    pick_task()
    if LAYOUT == "single_file":
        fold_engine()
    for folder in [*Path("engine").glob("[!_.]*/"), *map(Path, ("engine", "checks", "tasks", "tests", "."))]:
        for cache in ("__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"):  # a local checkout may have them
            shutil.rmtree(folder / cache, ignore_errors=True)
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


if __name__ == "__main__":
    main()
