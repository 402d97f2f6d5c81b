"""Streams, lanes and loaders as splits: no sample is lost or doubled, on any number of ranks and across a resume."""

import io
import json
import tarfile

import pytest
import torch
from oracle import plain_in_order, plain_val_loss
from processes import assert_close, assert_same_run, checkpoint, log_rows
from test_objectives import STOPPING
from torch.utils.data import default_collate

STREAM = """
    class Stream(torch.utils.data.IterableDataset):
        def __init__(self, count, seed): self.rows = Rows("", count, seed)
        def __iter__(self): return (self.rows[index] for index in range(len(self.rows)))
    def load_data(options): return {"train": Stream(26, 0), "val": Stream(7, 1)}
"""
LANES = """
    def lane_of(count, seed, lane, lanes, epoch):
        print(lane, file=open(f"opened-{RANK}-{epoch}", "a"))
        ends = [0, 3, 15, 17, count] if count > 7 else [0, 2, 2, 6, 7]  # the lanes end at other times
        data = Rows("", count, seed)
        return (data[index] for index in (range(ends[lane], ends[lane + 1]) if lanes > 1 else range(count)))
    def load_data(options):
        from functools import partial
        return {"train": partial(lane_of, 26, 0), "val": partial(lane_of, 7, 1)}
"""
NOTING = """
    def step(model, batch, context):
        if context.split == "train" and not context.is_repeat:
            print(*batch["id"].tolist(), file=open(f"seen-{context.epoch}", "a"))
        return {"loss": model(batch["id"][:, None].float().expand(-1, 4) / 50).square(), "_id": batch["id"]}
    def metrics(outputs): return {"distinct": len(outputs["_id"].unique()), "count": len(outputs["_id"])}
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_a_plain_stream_matches_the_plain_loop_across_a_resume(rows, tmp_path, workers):
    task, listed = rows(STREAM + STOPPING), rows(name="listed")
    assert "at step 6" in task.run(3, env={"STOP": 6}, max_steps=99, micro_batch_size=2, workers=workers).failed()
    task.run(2, max_steps=99, micro_batch_size=3, workers=workers).succeeded()
    model, log = plain_in_order(listed), log_rows(tmp_path / "run")
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())
    assert [row["step"] for row in log] == [4, 8, 12]
    assert_close(log[-1]["val/loss"], plain_val_loss(listed, model))


@pytest.mark.parametrize("workers", [0, 2])
def test_lanes_that_end_unevenly_match_the_plain_loop_and_each_is_opened_by_one_rank(rows, tmp_path, workers):
    task, listed = rows(LANES + STOPPING), rows(name="listed")
    assert "at step 6" in task.run(3, env={"STOP": 6}, max_steps=99, micro_batch_size=2, workers=workers).failed()
    assert [(tmp_path / f"opened-{rank}-1").read_text().count("\n") for rank in range(3)] == [2, 1, 1]
    assert "must keep it" in task.run(2, max_steps=99, micro_batch_size=4).failed()
    task.run(2, max_steps=99, workers=workers).succeeded()
    data, model = listed.load_data(None)["train"], listed.network()
    steps = [[0, 1, 3, 4, 15, 16, 17, 18], [2, 5, 6, 19, 20, 7, 8], [21, 22, 9, 10, 23, 24, 11, 12], [25, 13, 14]]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for samples in steps * 3:  # two from each lane in turn, while they fit
        batch = default_collate([data[index] for index in samples])
        optimizer.zero_grad()
        listed.step(model, batch)["loss"].mean().backward()
        optimizer.step()
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())
    assert_close(log_rows(tmp_path / "run")[-1]["val/loss"], plain_val_loss(listed, model))


def test_a_step_may_take_its_batch_apart_though_an_idle_rank_repeats_one(rows, tmp_path):
    popping = """
    def build_collate(options, data, split): return lambda samples: dict(enumerate(torch.utils.data.default_collate(samples)))
    def step(model, batch): return rows.step(model, [batch.pop(0), batch.pop(1)])
"""
    rows(STREAM + popping).run(2, max_steps=99).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(rows(name="listed")).state_dict())


def test_an_endless_stream_that_draws_at_random_gives_one_result(rows, tmp_path):
    task = rows(
        """
    def endless(lane, lanes, epoch):
        while True:
            x = torch.randn(4)
            yield x, x.sum()
    def load_data(options): return {"train": endless, "val": Rows("", 7, 1)}
"""
        + STOPPING
    )
    assert "--max-steps" in task.run().failed()
    task.run(1, out="one", max_steps=9, log_every=4).succeeded()
    task.run(3, env={"STOP": 5}, max_steps=9, log_every=4, workers=1).failed()
    task.run(2, max_steps=9, log_every=4).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "one")


LIBRARIES = {
    "datasets, one stream": """
    import datasets
    def load_data(options):
        stream = datasets.load_dataset("json", data_files=sorted(map(str, Path().glob("*.jsonl"))), streaming=True, cache_dir="cache")["train"]
        return {"train": stream.shuffle(seed=0, buffer_size=7), "val": stream}
""",
    "datasets, in lanes": """
    import datasets
    def lanes(lane, lanes, epoch):
        stream = datasets.load_dataset("json", data_files=sorted(map(str, Path().glob("*.jsonl"))), streaming=True, cache_dir="cache")["train"]
        return stream.shard(lanes, lane).shuffle(seed=epoch, buffer_size=7)
    def load_data(options): return {"train": lanes, "val": lanes}
""",
    "webdataset, which splits itself by rank": """
    import webdataset as wds
    def load_data(options):
        stream = wds.WebDataset(sorted(map(str, Path().glob("*.tar"))), shardshuffle=False, nodesplitter=wds.split_by_node)
        stream = stream.map(lambda sample: {"id": int(sample["cls"])})
        return {"train": stream, "val": stream}
""",
    "webdataset, in lanes": """
    import webdataset as wds
    def lanes(lane, lanes, epoch):
        stream = wds.WebDataset(sorted(map(str, Path().glob("*.tar")))[lane::lanes], shardshuffle=False)
        return stream.shuffle(7, seed=epoch).map(lambda sample: {"id": int(sample["cls"])})
    def load_data(options): return {"train": lanes, "val": lanes}
""",
}


@pytest.fixture
def shards(tmp_path):
    for number, ids in enumerate(torch.arange(53).split([9, 14, 3, 11, 16])):
        (tmp_path / f"{number}.jsonl").write_text("".join(json.dumps({"id": n}) + "\n" for n in ids.tolist()))
        with tarfile.open(tmp_path / f"{number}.tar", "w") as archive:
            for n in ids.tolist():
                member = tarfile.TarInfo(f"{n}.cls")
                member.size = len(str(n))
                archive.addfile(member, io.BytesIO(str(n).encode()))


@pytest.mark.usefixtures("shards")
@pytest.mark.parametrize("name", LIBRARIES)
def test_real_streaming_libraries_lose_and_double_no_sample(rows, tmp_path, name):
    task = rows("    from pathlib import Path" + LIBRARIES[name] + NOTING + STOPPING)
    settings, env = {"max_steps": 99, "epochs": 2, "micro_batch_size": 3}, {"HF_HUB_OFFLINE": 1}
    assert "at step 3" in task.run(3, env=env | {"STOP": 3}, workers=1, **settings).wait(120).failed()
    task.run(2, env=env, workers=2, **settings).wait(120).succeeded()
    orders = [list(map(int, (tmp_path / f"seen-{epoch}").read_text().split())) for epoch in (0, 1)]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(53))
    assert [(row["val/distinct"], row["val/count"]) for row in log_rows(tmp_path / "run")] == [(53, 53)] * 2


@pytest.mark.parametrize(
    "source, message",
    [
        (
            STREAM.replace("range(len(self.rows))", "__import__('random').Random().sample(range(26), 26)"),
            "Give its shuffling a fixed seed",
        ),
        (
            STREAM.replace(
                "(self.rows[index] for index in range(len(self.rows)))",
                "vars(self).setdefault('once', map(self.rows.__getitem__, [*range(26)] * 9))",
            ),
            "each time that it is opened",
        ),
        (
            "def load_data(options): return {'train': lambda lane, lanes, epoch: list(tensors()['train'])}",
            "files[lane::lanes]",
        ),
        (STREAM + "    def sample_weights(data): return [1]", "Remove sample_weights"),
    ],
    ids=["unseeded", "used up", "lanes alike", "weights"],
)
def test_a_stream_that_would_lose_or_double_samples_is_refused(rows, tmp_path, source, message):
    assert message in rows(source).run(max_steps=5).failed() and not (tmp_path / "run" / "last.pt").exists()


def test_a_loader_lends_its_dataset_and_collate_function_and_says_what_it_does_not(rows, tmp_path):
    task = rows("""
        def doubled(samples): return [2 * part for part in torch.utils.data.default_collate(samples)]
        def load_data(options):
            return {"train": torch.utils.data.DataLoader(Rows("", 26, 0), 5, shuffle=True, collate_fn=doubled)}
    """)
    assert "Its batch size, order, drop_last, workers" in task.run(3, lr=0.01).succeeded()
    listed = rows(name="listed")
    model = listed.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    plain_in_order(
        listed,
        model,
        [optimizer],
        loss=lambda model, batch, _: listed.step(model, [2 * b for b in batch])["loss"].mean(),
    )
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("sampler=torch.utils.data.WeightedRandomSampler([1] * 26, 26)", "Use sample_weights"),
        ("sampler=torch.utils.data.RandomSampler(range(26), num_samples=5)", "its own RandomSampler"),
        ("batch_sampler=[[0, 1]]", "makes its batches in its own way"),
    ],
)
def test_a_loader_whose_sampler_would_be_dropped_is_refused(rows, arguments, message):
    assert (
        message
        in rows(
            f"def load_data(options): return {{'train': torch.utils.data.DataLoader(Rows('', 26, 0), {arguments})}}"
        )
        .run()
        .failed()
    )
