"""compare.py --plot shows the logged numbers."""

import json
import sys

import compare
import pytest

pytestmark = pytest.mark.quick


@pytest.fixture
def plot(tmp_path, monkeypatch):
    """Three runs: two seeds at one learning rate, and one that stopped after a loss that was not finite."""
    for number, (lr, losses) in enumerate([(0.1, [3.0, 2.0, 1.0]), (0.1, [6.0, 5.0, 4.0]), (9.0, [7.0, None])]):
        settings = {"lr": lr, "seed": number, "epochs": 3, "max_steps": None, "patience": None}
        log = [{"epoch": n, "step": 7 * n, "train/loss": loss, "train/lr": lr} for n, loss in enumerate(losses, 1)]
        log[0]["val/f1"] = number / 4
        log += [{"step": 7, "test/loss": 0.5}] if number == 0 else []
        folder = tmp_path / "runs" / str(number)
        folder.mkdir(parents=True)
        (folder / "config.yaml").write_text(json.dumps(settings | {"best_by": "val/f1", "best_mode": "max"}))
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in log))
    monkeypatch.chdir(tmp_path)

    def plot(file):
        monkeypatch.setattr("sys.argv", ["compare.py", "--plot", file])
        compare.main()

    return plot


def test_each_run_has_its_curve_in_the_colour_of_its_line_of_the_table(plot, monkeypatch, tmp_path):
    from matplotlib.figure import Figure

    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, file: (figures.append(figure), save(figure, file)))
    plot("curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    (figure,) = figures
    assert {panel.get_title(): [line.get_xydata().tolist() for line in panel.lines] for panel in figure.axes} == {
        "train/loss": [[[7, 3], [14, 2], [21, 1]], [[7, 6], [14, 5], [21, 4]], [[7, 7]]],
        "val/f1": [[[7, 0]], [[7, 0.25]], [[7, 0.5]]],
    }
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.texts] == ["lr=0.1", "lr=9.0, unfinished: runs/2"]
    first, second = (line.get_color() for line in legend.get_lines())
    assert first != second
    assert [line.get_color() for line in figure.axes[0].lines] == [first, first, second]


def test_without_matplotlib_the_table_works_and_plot_says_what_to_install(plot, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr("sys.argv", ["compare.py"])
    compare.main()
    assert "val/f1" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        plot("curves.png")
    assert "pip install matplotlib" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["absent/curves.png", "curves.unknown"])
def test_a_file_that_cannot_be_written_is_named(plot, file):
    with pytest.raises(SystemExit, match=f"Cannot write {file}"):
        plot(file)
