"""The recipes in the docs run, learn, pass smoke, and compute what they say."""

import difflib
import json
import math
import re
import runpy
import shutil
import sys

import pytest
import torch
from oracle import module_of
from processes import (
    EXAMPLES,
    ROOT,
    TORCHRUN,
    Job,
    assert_close,
    assert_same_run,
    checkpoint,
    command,
    flags,
    free_port,
    log_rows,
    rank_envs,
)
from torch.utils.data import DistributedSampler
from torch_geometric.data import Batch

FOLDER = ROOT / "docs" / "recipes"
RECIPES = {  # settings, and a score with the range in which it must end
    "multi_label": ({}, "val/auroc", 0.98, 1),
    "sequences": ({}, "val/accuracy", 0.85, 1),  # chance is 0.1, and the first token cannot be known
    "link_prediction": ({"batch_size": 256}, "val/accuracy", 0.85, 1),
    "regression": ({}, "val/rmse", 0, 30),  # the target's spread is 100
    "contrastive": ({}, "val/accuracy", 0.9, 1),  # chance is 1 in 64
    "vae": ({}, "val/error", 0, 10),  # the data's own squares add up to about 80
    "unfreezing": ({"ema_decay": 0.9}, "val/accuracy", 0.9, 1),
    "forces": ({}, "val/force_mae", 0, 0.1),  # forces are about 0.6
    "hetero_links": (
        {"best_by": "val/mrr", "best_mode": "max"},
        "val/mrr",
        0.55,
        1,
    ),  # chance is 0.29, and the best 0.66
    "lazy_hetero_after": ({}, "val/accuracy", 0.99, 1),
    "gpt": (
        {"max_steps": 150, "schedule": "wsd", "batch_size": 32, "micro_batch_size": 16, "lr": 0.01},
        "val/loss",
        0,
        2,
    ),  # chance is 2.77
    "lora": ({"save_trained_only": True, "batch_size": 16, "epochs": 3}, "val/perplexity", 1, 11),  # chance is 13
    # With a queue that is never filled it ends at 0.29, and with a key encoder that never moves at 0.11.
    "moco": ({"best_by": "val/retrieval", "best_mode": "max", "epochs": 3}, "val/retrieval", 0.95, 1),
    "metric_learning": (
        {"precision": "fp16", "sync_batchnorm": True, "best_by": "val_noisy/recall", "best_mode": "max", "epochs": 2},
        "val_clean/recall",
        0.95,
        1,
    ),  # untrained, or with shuffled batches, it gives 0.06
    "full_graph": ({"epochs": 50, "validate_every": 10}, "test/accuracy", 0.85, 1),  # the features alone give 0.37
    "full_graph_links": ({"epochs": 50, "lr": 0.01, "validate_every": 10}, "test/accuracy", 0.93, 1),  # chance is 0.5
}


@pytest.fixture(scope="session")
def tiny_language_model(tmp_path_factory):
    """A folder with an untrained GPT-2 and a tokenizer of 13 words, and a text that counts upwards."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    folder, words = tmp_path_factory.mktemp("language"), ["The", *map(str, range(12))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "The"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    GPT2LMHeadModel(GPT2Config(vocab_size=13, bos_token_id=0, eos_token_id=0, **sizes)).save_pretrained(folder)
    lines = [
        " ".join(["The", *(str((n + k) % 12) for k in range(1 + n * 7 % 23))]) + f" {n // 12 % 12}" for n in range(253)
    ]
    (folder / "text.txt").write_text("\n".join(lines))
    return folder


def recipe_settings(name, request):
    if name == "gpt" and not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    settings = {"lr": 0.02, "epochs": 6} | RECIPES[name][0]
    if name == "lora":
        folder = request.getfixturevalue("tiny_language_model")
        settings |= {"model": folder, "text": folder / "text.txt"}
    task = FOLDER / f"{name}.py"
    if name == "hetero_links":  # as in a project of the hetero_node example
        task = request.getfixturevalue("tmp_path") / task.name
        shutil.copy(FOLDER / task.name, task)
        shutil.copytree(EXAMPLES / "example", task.parent / "example")
    return task, settings


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_learns_on_two_ranks(start, request, tmp_path, name):
    (task, settings), (_, score, low, high) = recipe_settings(name, request), RECIPES[name]
    start(2, task, **settings).wait(120).succeeded()
    assert low <= log_rows(tmp_path / "run")[-1][score] <= high


@pytest.mark.parametrize("name", ["moco", "metric_learning", "full_graph", "full_graph_links"])
def test_three_ranks_give_a_recipe_the_weights_and_scores_of_one(start, request, tmp_path, name):
    task, settings = recipe_settings(name, request)
    settings |= {"optimizer": "sgd", "lr": 0.1, "max_steps": 6, "precision": "fp32"}  # fp16 rounds each rank's share
    start(1, task, "one", **settings).succeeded()
    start(3, task, "three", micro_batch_size=11 if name == "moco" else None, **settings).succeeded()
    assert_same_run(tmp_path / "three", tmp_path / "one")


def test_the_metric_learning_recipes_batches_have_16_people_with_4_samples_each():
    task = module_of(FOLDER / "metric_learning.py")
    data = task.load_data(None)
    order = task.sample_order(data, 0)
    assert len(order) == len(order.unique()) == 62 * 64
    for batch in data["train"].tensors[1][order].split(64):
        assert batch.unique(return_counts=True)[1].tolist() == [4] * 16


def test_no_link_that_the_full_graph_recipe_predicts_is_a_message_edge():
    task = module_of(FOLDER / "full_graph_links.py")

    def pairs(edges):
        return set(map(tuple, edges.T.tolist()))

    seen = set()  # by this split and those before it
    for graph in task.load_data(None).values():
        likes = graph[task.LIKES]
        seen |= pairs(likes.edge_index) | pairs(graph[task.LIKED_BY].edge_index.flip(0))
        answers = pairs(likes.edge_label_index[:, likes.edge_label == 1])
        assert len(answers) > 300 and len(seen) > 1500 and not answers & seen
        seen |= answers


def test_a_sweep_goes_on_after_a_trial_diverges_and_finds_the_same_on_two_ranks(project, tmp_path):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    script, found = shutil.copy(FOLDER / "sweep.py", tmp_path), []
    words = flags(task=FOLDER / "regression.py", epochs=2, device="cpu")
    for ranks in (1, 2):
        output = Job(script, words, rank_envs(ranks), tmp_path).wait(120).succeeded()
        assert len(re.findall("Trial 0 failed with parameters.*?FloatingPointError", output)) == ranks
        found += [(float(lr), float(loss)) for lr, loss in re.findall(r"best is {'lr': (.*?)}.*? of ([\d.]+)", output)]
    assert_close(found, [found[0]] * 3)
    assert found[0][1] < 0.2  # predicting the mean gives 1


def check_smoke(start, request, name):
    task, settings = recipe_settings(name, request) if name in RECIPES else (FOLDER / f"{name}.py", {})
    output = start(1, task, None, "smoke.py", **settings).wait(180).succeeded()
    assert "smoke: PASSED" in output and "\nnote  " not in output.replace("note  no gradient on this slice", ""), output


def test_smoke_raises_no_alarm_on_a_recipe(start, request):
    """`make soak` does this for every recipe."""
    check_smoke(start, request, "contrastive")


def test_every_recipe_is_tested_here_or_with_its_edit():
    others = {"spawn_before", "spawn_after", "lazy_hetero_before", "lazy_hetero_own_loop", "gan", "sweep"}
    others |= {"from_smiles", "from_tables"}  # in test_after_training.py
    assert {path.stem for path in FOLDER.glob("*.py")} == {*RECIPES, *others}


def test_the_exported_adapter_gives_the_logged_perplexity_in_plain_transformers(start, project, request, tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    task, settings = recipe_settings("lora", request)
    start(3, task, **settings | {"epochs": 1}).wait(120).succeeded()
    assert all("lora" in name for name in checkpoint(tmp_path / "run")["model"])
    command(sys.executable, task, tmp_path / "run", tmp_path / "adapter", env={"PYTHONPATH": project})
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(settings["model"]), tmp_path / "adapter"
    ).eval()
    encode = AutoTokenizer.from_pretrained(settings["model"])
    lines = [torch.tensor([encode(line).input_ids]) for line in settings["text"].read_text().splitlines()[::10]]
    total = sum(model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in lines)
    loss, row = total / sum(ids.numel() - 1 for ids in lines), log_rows(tmp_path / "run")[-1]
    assert_close([row["val/loss"], math.log(row["val/perplexity"])], [loss, loss])
    assert (
        row["val/sample"].startswith("The ")
        and json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["r"] == 8
    )


def test_the_recipes_auroc_counts_pairs_and_ties():
    metrics = runpy.run_path(str(FOLDER / "multi_label.py"))["metrics"]
    outputs = {"_logits": torch.tensor([[0.1], [0.4], [0.4], [0.8]]), "_y": torch.tensor([[0], [0], [1], [1]])}
    assert metrics(outputs) == {"auroc": 3.5 / 4}


def test_the_ported_spawn_script_gives_the_originals_weights(start, tmp_path):
    command(sys.executable, FOLDER / "spawn_before.py", cwd=tmp_path, env={"MASTER_PORT": free_port()})
    after = FOLDER / "spawn_after.py"
    start(3, after, args=after.read_text().split("Run with")[1].splitlines()[0].split()).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], checkpoint(tmp_path, "weights.pt"))


def test_the_lazy_hetero_script_keeps_its_loop_and_gives_a_plain_pyg_loops_weights_on_two_ranks(project, tmp_path):
    fixed = FOLDER / "lazy_hetero_own_loop.py"
    mains = [path.read_text().split("def main")[1].splitlines() for path in (FOLDER / "lazy_hetero_before.py", fixed)]
    assert sum(line.startswith("+") for line in difflib.ndiff(*mains)) == 5
    shutil.copy(project / "train.py", tmp_path)
    Job(shutil.copy(fixed, tmp_path), [], rank_envs(2, CUDA_VISIBLE_DEVICES=""), tmp_path).succeeded()

    script = runpy.run_path(str(fixed))
    torch.manual_seed(0)
    graphs = [script["make_graph"](number % 3 == 1) for number in range(600)]
    for graph in (graph for graph in graphs if not graph.y):  # padded, so that PyG's own batching is right
        graph["tag"].x = torch.zeros(0, 2)
        for relation in (("tag", "on", "token"), ("token", "has", "tag")):
            graph[relation].edge_index = torch.zeros(2, 0, dtype=torch.long)
    model = script["Model"]()
    model(next(iter(torch.utils.data.DataLoader(graphs, 20, collate_fn=Batch.from_data_list))))
    optimizer, sampler = torch.optim.SGD(model.parameters(), lr=0.5), DistributedSampler(graphs, 1, 0)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for batch in torch.utils.data.DataLoader(graphs, 40, sampler=sampler, collate_fn=Batch.from_data_list):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), batch.y).backward()
            optimizer.step()
    assert_close(checkpoint(tmp_path, "weights.pt"), model.state_dict())
    assert model(batch).argmax(1).equal(batch.y)


def test_each_fault_of_the_lazy_hetero_script_fails_and_gets_its_cure(start, tmp_path):
    after, before = FOLDER / "lazy_hetero_after.py", FOLDER / "lazy_hetero_before.py"
    refusal = command(*TORCHRUN, "--nproc-per-node=1", before, cwd=tmp_path, check=False).stdout
    assert "Cannot add self-loops" in refusal or "add_self_loops" in refusal or "uninitialized parameters" in refusal
    faults = {
        ", add_self_loops=False": ("", "Pass add_self_loops=False to your GATConv."),
        'batch["token"].batch': ("batch.batch", "batch[node_type].batch"),
    }
    for right, (wrong, cure) in faults.items():
        (tmp_path / "faulty.py").write_text(after.read_text().replace(right, wrong))
        assert cure in start(1, tmp_path / "faulty.py").failed()
