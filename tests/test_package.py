"""`pip install` of this repository gives `ddp-smoke`, with no project."""

import shutil
import sys
import zipfile

import pytest
from processes import EXAMPLES, ROOT, command

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
PROJECT = EXAMPLES.parent
pytestmark = pytest.mark.xdist_group("package")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command(*PIP, "wheel", "--no-index", "--no-build-isolation", "--wheel-dir", folder, ROOT)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_has_the_observer_alone_and_no_dependency(wheel):
    observer = {path.relative_to(PROJECT).as_posix() for path in PROJECT.glob("ddp_smoke/observer/**/*.py")}
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA")))
    assert {name for name in names if ".dist-info/" not in name} == observer | {"ddp_smoke/__init__.py"}
    assert b"Requires-Dist" not in metadata


def test_installed_without_torch_it_names_a_line_of_a_script_that_runs_in_another_python(wheel, tmp_path):
    command(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    programs, work = tmp_path / "venv" / "bin", tmp_path / "work"
    command(*PIP, "--python", programs / "python", "install", "--no-index", wheel)
    work.mkdir()
    shutil.copy(ROOT / "tests" / "corpus" / "harmless" / "one_temporary_name.py", work / "mine.py")
    result = command(programs / "ddp-smoke", "--", sys.executable, "mine.py", cwd=work, check=False)
    assert result.returncode == 1, result.stdout
    assert 'mine.py:33: torch.save(state, self.dir / "last.tmp")' in result.stdout
    assert [path.name for path in work.iterdir()] == ["mine.py"]
