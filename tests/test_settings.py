"""Settings read as people write them, and mistakes get a short error before anything is written."""

import json
import re
import sys
from argparse import ArgumentError

import pytest
import yaml
from processes import EXAMPLES, TASKS
from torch.distributed.run import get_args_parser

import train
from ddp_extras import UserError

OPTIONS = """
from dataclasses import dataclass, field
from typing import Literal
@dataclass
class Options:
    name: str = "x"
    sizes: list[int] = field(default_factory=list)
    act: Literal["relu", "none"] = "relu"
    limit: None | float = 1.0
    no_bias: bool = False
    bare: tuple = (64, 32)
    pair: tuple[str, int] = ("a", 1)
    table: dict = field(default_factory=lambda: {"a": 1})
load_data = build_model = step = lambda *arguments: None
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    (tmp_path / "task.py").write_text(OPTIONS)
    monkeypatch.setattr(train, "__file__", str(tmp_path / "train.py"))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def read(text=None, *argv):
        if text is not None:
            (tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        _, config, options = train.read_settings(argv)
        return json.loads(json.dumps(vars(config) | vars(options) | {"config": None}, default=str))  # as a run stores

    yield read
    sys.modules.pop("task", None)


@pytest.mark.parametrize(
    "text, argv, expected",
    [
        ("lr: 1e-3\nseed: 010\nname: no", [], {"lr": 0.001, "seed": 10, "name": "no"}),
        ("name: 1:00:00\nbatch-size: 1_000", [], {"name": "1:00:00", "batch_size": 1000}),
        ("\ufeffepochs: 3\r\n\r\n# note\r\ndrop_last: Yes  # why\r\n", [], {"epochs": 3, "drop_last": True}),
        ("epochs: 3\nname: é".encode("utf-16"), [], {"epochs": 3, "name": "é"}),
        ("", [], {"batch_size": 64}),
        ("out_dir: $SCRATCH/run", ["--out-dir", "/data/run"], {"out_dir": "/data/run"}),
        ("name: '[a, b] costs ${price}'", [], {"name": "[a, b] costs ${price}"}),
        ("bare: 64", ["--pair", "b", "3"], {"bare": [64], "pair": ["b", 3]}),
        ("---\n# nothing\n", [], {"batch_size": 64}),
        ("epochs: 3\ndrop_last: true", ["--epochs=4", "--no-drop-last"], {"epochs": 4, "drop_last": False}),
        (
            "drop_last: on\nmax_steps: 5",
            ["--drop-last", "false", "--max-steps", "none"],
            {"drop_last": False, "max_steps": None},
        ),
        ("sizes: [1, 2]\nact: none\nlimit:", [], {"sizes": [1, 2], "act": "none", "limit": None}),
        (
            None,
            ["--sizes", "3", "-4", "--batch_size", "5", "--limit", "-.5"],
            {"sizes": [3, -4], "batch_size": 5, "limit": -0.5},
        ),
        (None, ["--lr", "1", "--lr=2", "--drop-last", "--no-drop-last"], {"lr": 2, "drop_last": False}),
        (None, ["--no-bias", "--name", "a: b #c"], {"no_bias": True, "name": "a: b #c"}),
    ],
)
def test_values_mean_what_was_typed_and_survive_a_runs_config_file(read, text, argv, expected):
    settings = read(text, *argv)
    assert {name: settings[name] for name in expected} == expected
    assert read(yaml.safe_dump(settings)) == settings


@pytest.mark.parametrize(
    "text, argv, message",
    [
        ("epoch: 3", [], "Unknown setting epoch in .*config.yaml"),
        (None, ["--learning-rate", "1"], "Unknown setting --learning-rate"),
        ("lr: 1\nlr: 2", [], "'lr' is given twice in"),
        ("batch_size: 1\nbatch-size: 2", [], "given twice"),
        ("lr: 0,001", [], "--lr takes one float, but got '0,001'"),
        ("lr: nan", [], "--lr must be finite"),
        ("name: [a, b]", [], "--name takes one text"),
        ("name:\n  first: a", [], "--name takes one text"),
        ("out_dir: /scratch/$USER/run", [], r"Nothing expands the \$ in /scratch/\$USER/run"),
        ("lr:", [], "--lr takes one float"),
        ("lr:0.1", [], "space after the colon"),
        ("optimizer:\n  name: sgd", [], "--optimizer takes one .*adamw.*adam.*sgd"),
        ("lr: [1", [], "Cannot read the settings"),
        (None, ["--epochs"], "--epochs: expected one argument"),
        (None, ["--epochs", "2.5"], "--epochs takes one int"),
        (None, ["--batch-size", "0"], "at least 1"),
        (None, ["--drop-last", "maybe"], "--drop-last takes one bool"),
        (None, ["epochs=3"], "Unknown setting epochs=3"),
        (None, ["--config", "absent.yaml"], "Cannot read the settings in .*absent.yaml"),
        (None, ["--task", "absent.py"], "absent.py is not a Python file"),
        (None, ["--task", ""], "--task takes"),
        (None, ["--out-dir", ""], "--out-dir takes"),
        (None, ["--lr", "inf"], "--lr must be finite"),
        (None, ["--ema-decay", "2"], "at most 1"),
        (None, ["--min-lr", "1"], "is above --lr"),
        (None, ["--sync-batchnorm", "--deterministic"], "Drop it or --deterministic"),
        (None, ["--best-by", "val/rmse"], "--best-mode"),
        (None, ["--momentum", "0.9"], "--momentum is for --optimizer sgd"),
    ],
)
def test_mistakes_are_named(read, capsys, text, argv, message):
    with pytest.raises((UserError, train.UserError, ArgumentError)) as refusal:
        read(text, *argv)
    assert re.search(message, str(refusal.value) + capsys.readouterr().err)


def test_an_option_with_no_default_is_named_until_it_is_given(read, tmp_path):
    (tmp_path / "task.py").write_text(OPTIONS.replace("    name:", "    my_fold: int\n    name:"))
    with pytest.raises(UserError, match="'my_fold' has no default. Pass --my-fold"):
        read()
    assert [read(None, "--my_fold=1")["my_fold"], read("my-fold: 2")["my_fold"]] == [1, 2]
    with pytest.raises(SystemExit, match="0"):
        read("", "--help")


def test_a_task_that_would_hide_a_module_is_refused(read, tmp_path):
    (tmp_path / "json.py").write_text(OPTIONS)
    with pytest.raises(UserError, match="would hide Python's module 'json'"):
        read(None, "--task", str(tmp_path / "json.py"))


@pytest.mark.parametrize(
    "source, message",
    [
        ("del step", "does not define step"),
        ("def step(model, batch): return {'loss': toy.step(model, batch)['loss'].mean()}", 'reduction="none"'),
        ("def step(model, batch): return toy.step(model, batch) | {'mae': 'low'}", "'mae' is a str"),
        ("def build_optimizer(model, config): return torch.optim.SGD(model.parameters()), None", "one optimizer"),
        ("def step(model, batch): return toy.step(model, batch)['loss']", "must return a dict of tensors"),
        ("def step(model, batch): return toy.step(model, batch) | {'weight': batch['id']}", '"weight" has shape'),
        ("def step(model, batch): return {'loss': toy.step(model, batch)['loss'].detach()}", "depends on no parameter"),
        ("def load_data(options): return {'train': iter([1])}", "cannot be indexed"),
        ("def load_data(options): return {'train': torch.utils.data.ChainDataset([])}", "The train data is empty"),
        ("def load_data(options): return {'train': torch.utils.data.DataLoader([1], sampler=[0])}", "has its own list"),
        ("def load_data(options): return {'train': [1], 'val': []}", "The val data is empty"),
        ("def load_data(options): return {'train': [1], 'valid': [1]}", "not ['train', 'valid']"),
        ("def describe(data): return {'classes': np.arange(3)}", "in what describe returns"),
        (
            "def build_optimizer(model, config): return torch.optim.SGD(model.parameters(), weight_decay=np.zeros(1))",
            "optimizer's state",
        ),
        (
            "def build_scheduler(optimizer, config): return torch.optim.lr_scheduler.MultiStepLR(optimizer, [9], np.ones(1))",
            "scheduler's state",
        ),
        ("def build_model(options, spec): pass", "not NoneType"),
        ("def build_model(options, spec): return nn.ReLU()", "no parameter to train"),
        ("def sample_weights(data): return [1, 2]", "must return 53 finite weights"),
        ("@dataclass\nclass Options:\n    lr: float = 1", "'lr' is already a setting"),
        ("class Options:\n    width = 1", "must be a dataclass"),
        ("def load_data(options): raise SystemExit('no such file')", "no such file"),
    ],
)
def test_a_faulty_task_gets_a_short_error_before_anything_is_written(start, variant, tmp_path, source, message):
    output = start(1, variant(source)).failed()
    assert message in output and "Traceback" not in output and len(output.splitlines()) < 7
    assert not list(tmp_path.glob("run/[!.]*"))


def test_an_error_that_all_ranks_hit_is_printed_once(start, variant, tmp_path):
    task = variant("def step(model, batch): return {'loss': toy.step(model, batch)['loss'].mean()}")
    assert start(3, task).failed().count("scalar loss") == 1
    assert not list(tmp_path.glob("run/[!.]*"))


def test_help_lists_the_tasks_options_too(start):
    output = start(task=TASKS / "toy.py", args=["--help"]).succeeded()
    assert "--micro-batch-size" in output and "--val-samples" in output


@pytest.mark.parametrize(
    "source, shown",
    [
        ("def load_data(options): return {'train': Samples(RANK, 9, False)}", "train data["),
        ("def load_data(options): return {'train': Samples(0, 9 + RANK, False)}", "length: 10 on rank 1, 9 on rank 0"),
        (
            "def describe(data): return {'names': ['a', 'b'][:: 1 - 2 * RANK]}",
            "spec['names'][0]: b on rank 1, a on rank 0",
        ),
        (
            "def build_model(options, spec):\n    return nn.ModuleDict([(n, nn.Linear(2, 2)) for n in 'ab'[:: 1 - 2 * RANK]])",
            "b.weight [2, 2] on rank 1, a.weight [2, 2] on rank 0",
        ),
        (
            "Options = dataclass(type('Options', (toy.Options,), {'__annotations__': {'hidden': int}, 'hidden': 8 + RANK}))",
            "hidden: 9 on rank 1, 8",
        ),
    ],
)
def test_ranks_that_disagree_see_both_sides(start, variant, source, shown):
    assert shown in start(2, variant(source)).failed()


def test_a_dataset_that_is_random_on_every_access_is_no_disagreement(start, variant):
    task = variant("""
        class Wild(Samples):
            def __getitem__(self, index):
                return super().__getitem__(index) | {"noise": np.random.default_rng().normal(size=3)}
        def load_data(options):
            return {"train": Wild(0, 20, True)}
    """)
    assert "Done" in start(2, task, epochs=1).succeeded()


@pytest.mark.parametrize("example", ["hetero_graph", "hetero_node", "tensor"])
def test_torchrun_mistakes_no_flag_for_one_of_its_own(example):
    _, config, options = train.read_settings(["--task", str(EXAMPLES / f"{example}.py")])
    flags = [f"--{name.replace('_', '-')}" for name in [*vars(config), *vars(options), "score", "output"]]
    assert get_args_parser().parse_args(["train.py", *flags]).training_script_args == flags


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n"
        + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(9))
        + "name: *a9",
        "".join(f"key{number}: 1\n" for number in range(40_000)),
        "sizes: " + "[" * 2000 + "]" * 2000,
        "sizes: &self [*self]",
    ],
    ids=["aliases", "keys", "nesting", "a circle"],
)
def test_a_settings_file_that_would_take_minutes_is_refused(read, text):
    with pytest.raises(UserError, match="is too large for a settings file|Cannot read the settings") as refusal:
        read(text)
    assert len(str(refusal.value)) < 400
