"""Put the chosen example in place, and drop the others. Runs in the new project's folder."""

import json
import shutil
from pathlib import Path

TASK = "{{ cookiecutter.task }}"
EXAMPLE_MODULES = r""" {{ cookiecutter._example_modules | tojson }} """
FOLDERS = ("tasks/example", "tasks", "ddp_extras", "ddp_predict", "ddp_smoke", "tests", ".")
CACHES = ("__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache")


def files_of(task: str, modules: list[str]) -> dict[Path, Path]:
    """Where each file of an example is in the template, and where it goes in the project."""
    files = {f"{task}.py": "task.py", f"{task}.yaml": "config.yaml"}
    files |= {f"example/{name}.py": f"example/{name}.py" for name in modules}
    return {Path("tasks", source): Path(target) for source, target in files.items()}


def main() -> None:
    examples = {task: files_of(task, modules) for task, modules in json.loads(EXAMPLE_MODULES).items()}
    for source, target in examples[TASK].items():
        if target.exists():  # cookiecutter was told to generate over a project
            print(f"Kept your {target}.")
        else:
            target.parent.mkdir(exist_ok=True)
            shutil.copy(source, target)
    for source in set().union(*examples.values()):
        source.unlink()
    for folder in map(Path, FOLDERS):
        for cache in CACHES:  # a local checkout of the template may have them
            shutil.rmtree(folder / cache, ignore_errors=True)
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


if __name__ == "__main__":
    main()
