"""The number of processes changes the speed and not the result."""

import pytest
import torch
import toy
from oracle import SGD, plain_loop, plain_loss, plain_scores, plain_sgd, recorded_batches
from processes import assert_close, assert_same_run, checkpoint, log_rows

BASE = {**SGD, "batch_size": 12, "epochs": 2}


@pytest.mark.parametrize(
    "ranks, changes",
    [
        (3, {}),
        (3, {"micro_batch_size": 7}),  # more ranks than micro-batches
        (2, {"micro_batch_size": 1, "val_samples": 3}),  # accumulation, and micro-batches with no item
        (3, {"samples": 2, "val_samples": 1}),  # fewer samples than ranks
        (2, {"batch_size": 1, "samples": 11}),  # whole steps with no item
        (1, {"micro_batch_size": 5}),
    ],
)
def test_ranks_match_the_plain_loop_in_weights_and_scores(start, tmp_path, ranks, changes):
    settings = BASE | changes
    options = toy.Options(**{name: changes[name] for name in ("samples", "val_samples") if name in changes})
    model = plain_loop(recorded_batches(start, tmp_path, **settings), plain_sgd, options)
    start(ranks, **settings).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())
    *_, last, test = log_rows(tmp_path / "run")
    assert_close({name: last[name] for name in ("val/loss", "val/accuracy")}, plain_scores(model, "val", options))
    model.load_state_dict(checkpoint(tmp_path / "run", "best.pt")["model"])
    assert_close({name: test[name] for name in ("test/loss", "test/accuracy")}, plain_scores(model, "test", options))


def test_every_sample_is_used_once_an_epoch_in_a_new_order(start, tmp_path):
    start(3, env={"RECORD": tmp_path}, **BASE).succeeded()
    seen = [[line.split() for line in (tmp_path / f"seen-{r}.txt").read_text().splitlines()] for r in range(3)]
    # 53 samples: four steps in which all three ranks work, and a fifth with five samples, for two of them.
    assert [len(calls) for calls in seen] == [10, 10, 8]
    halves = [(calls[: len(calls) // 2], calls[len(calls) // 2 :]) for calls in seen]
    first, second = ([int(i) for half in halves for call in half[epoch] for i in call] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(53))
    assert first != second


def test_dropout_and_augmentation_do_not_depend_on_ranks_or_workers(start, tmp_path):
    noisy = {**BASE, "micro_batch_size": 4, "dropout": 0.3, "augment": True}
    start(1, out="reference", **noisy).succeeded()
    for ranks, workers in [(2, 0), (3, 0), (1, 2), (2, 1), (3, 2)]:
        start(ranks, out=f"{ranks}-{workers}", workers=workers, **noisy).succeeded()
        assert_same_run(tmp_path / f"{ranks}-{workers}", tmp_path / "reference")
    start(1, out="other", seed=1, **noisy).succeeded()
    with pytest.raises(AssertionError):
        assert_same_run(tmp_path / "other", tmp_path / "reference")


def test_augmentation_differs_between_samples_and_epochs(start, variant, tmp_path):
    task = variant("""
        class Noise(Samples):
            def __getitem__(self, index):
                return {**super().__getitem__(index), "noise": torch.tensor([torch.rand(()), random.random(), np.random.rand()])}
        def load_data(options):
            return {"train": Noise(0, 24, False)}
        def step(model, batch):
            with open(f"noise-{RANK}", "a") as file:
                print(*batch["noise"].flatten().tolist(), file=file)
            return toy.step(model, batch)
    """)
    start(2, task, workers=2, **BASE).succeeded()
    draws = [number for rank in (0, 1) for number in (tmp_path / f"noise-{rank}").read_text().split()]
    assert len(draws) == len(set(draws)) == 24 * 2 * 3


def test_class_weights_give_torchs_own_mean(start, variant, tmp_path):
    task = variant("""
        def step(model, batch):
            observe(model, batch)
            weights, y = torch.tensor([0.2, 1.0, 5.0]), batch["y"]
            loss = nn.functional.cross_entropy(model(batch).transpose(1, 2), y, weights, reduction="none")
            return {"loss": loss, "weight": weights[y.clamp(min=0)] * (y != -100)}
    """)
    weights = torch.tensor([0.2, 1.0, 5.0])
    batches = recorded_batches(start, tmp_path, **BASE)
    model = plain_loop(batches, plain_sgd, loss=lambda model, batch: plain_loss(model, batch, weight=weights))
    start(3, task, **BASE).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())


def test_a_model_with_many_buckets_matches_the_plain_loop(start, tmp_path):
    settings = BASE | {"hidden": 100_000, "lr": 1e-5, "epochs": 1, "val_samples": 0}  # DDP's first bucket is 1 MiB
    options = toy.Options(hidden=100_000)

    def optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9, weight_decay=0.01)

    model = plain_loop(recorded_batches(start, tmp_path, **settings), optimizer, options)
    start(2, micro_batch_size=5, **settings).succeeded()
    assert (model.head.weight - toy.Model(options).head.weight).abs().max() < 1e-4
    moved = checkpoint(tmp_path / "run")["optimizer"]["state"]
    start(1, out="one", micro_batch_size=5, **settings).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())
    assert_close(moved, checkpoint(tmp_path / "one")["optimizer"]["state"])  # momentum: the gradients, unscaled by lr


def test_keys_that_only_some_micro_batches_return_get_the_right_mean(start, variant, tmp_path):
    task = variant("""
        def step(model, batch):
            high = batch["id"][batch["id"] % 1001 >= 9] % 1001
            return toy.step(model, batch) | ({"high": high} if len(high) else {}) | {"_hidden": batch["id"]}
    """)
    start(3, task, micro_batch_size=2, **BASE).succeeded()
    row = log_rows(tmp_path / "run")[0]
    assert row["train/high"] == (9 + 52) / 2 and row["val/high"] == 9.5
    assert not [name for name in row if "hidden" in name]


def test_one_process_fills_the_cache_and_its_draws_leave_the_split_alone(start, variant, tmp_path):
    task = variant("""
        def load_data(options):
            if not os.path.exists("cache"):
                with open("misses", "a") as file:
                    print(RANK, file=file)
                torch.rand(3), random.random(), np.random.rand()
                time.sleep(float(os.environ.get("SLOW", 0)))
                Path("cache").touch()
            everything = Samples(0, 40, False)
            order = torch.randperm(40).tolist()
            return {"train": [everything[i] for i in order[:29]], "val": [everything[i] for i in order[29:]]}
    """)
    output = start(3, task, out="miss", env={"SLOW": 6}, timeout=3, **BASE).succeeded()
    assert (tmp_path / "misses").read_text() == "0\n"
    assert "rank 0 is still" in output and "in load_data" in output
    start(1, task, out="hit", **BASE).succeeded()
    (tmp_path / "cache").unlink()
    start(1, task, out="lone miss", **BASE).succeeded()
    assert_same_run(tmp_path / "miss", tmp_path / "hit")
    assert_same_run(tmp_path / "lone miss", tmp_path / "hit")


def test_prepare_data_runs_once_before_any_rank_loads(start, variant, tmp_path):
    task = variant("""
        def prepare_data(options):
            time.sleep(0.5)
            with open("cache", "x"):
                pass
        def load_data(options):
            assert os.path.exists("cache")
            return toy.load_data(options)
    """)
    assert "Done" in start(3, task, **BASE).succeeded()


def test_outputs_kept_from_worker_batches_hold_no_file_handles(start, variant, tmp_path):
    task = variant("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (150, 150))
        def step(model, batch):
            return toy.step(model, batch) | {"_id": batch["id"]}
        def metrics(outputs):
            return {"in_order": (outputs["_id"].diff() == 1).all(), "count": len(outputs["_id"])}
    """)
    start(2, task, workers=1, micro_batch_size=1, val_samples=401, max_steps=1, **BASE).succeeded()
    row = log_rows(tmp_path / "run")[0]
    assert (row["val/in_order"], row["val/count"]) == (1, 401)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_works_or_names_the_fix(start, variant, tmp_path, reentrant):
    task = variant(f"""
        from torch.utils.checkpoint import checkpoint
        def build_model(options, spec):
            model = Model(options)
            head = model.head.forward
            model.head.forward = lambda x: checkpoint(head, x, use_reentrant={reentrant})
            return model
    """)
    if reentrant:
        assert "use_reentrant=False" in start(2, task, **BASE).failed()
    else:
        model = plain_loop(recorded_batches(start, tmp_path, **BASE), plain_sgd)
        start(2, task, **BASE).succeeded()
        assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())


def test_tied_weights_load_strictly_into_the_plain_model(start, variant, tmp_path):
    task = variant("""
        def build_model(options, spec):
            model = Model(options)
            model.rare.bias = model.head.bias
            return model
    """)
    start(1, task, out="one", **BASE).succeeded()
    start(2, task, **BASE).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "one")
    model = toy.Model(toy.Options())
    model.load_state_dict(checkpoint(tmp_path / "run")["model"], strict=True)
    assert model.rare.bias.equal(model.head.bias)


BATCH_NORM = """
    def build_model(options, spec):
        return nn.Sequential(nn.Flatten(), nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.Linear(6, 1))
    def step(model, batch):
        return {"loss": (model(batch["x"])[:, 0] - batch["x"][:, 0, 0]) ** 2}
"""


def test_batchnorm_is_evaluated_with_rank_zeros_statistics_on_uneven_shares(start, variant, tmp_path):
    start(3, variant(BATCH_NORM), **BASE | {"lr": 0.01, "val_samples": 7}).succeeded()
    nn = torch.nn
    model = nn.Sequential(nn.Flatten(), nn.Linear(32, 6), nn.BatchNorm1d(6), nn.Linear(6, 1)).eval()
    model.load_state_dict(checkpoint(tmp_path / "run")["model"])
    x = toy.load_data(toy.Options(val_samples=7))["val"].x
    assert_close(log_rows(tmp_path / "run")[-2]["val/loss"], nn.functional.mse_loss(model(x)[:, 0], x[:, 0, 0]).item())
    assert model[2].num_batches_tracked == 10  # rank 0's forward passes, and none from the warm-up


def test_batchnorm_with_a_last_batch_of_one_names_drop_last(start, variant):
    settings = BASE | {"samples": 25, "lr": 0.01}
    assert "Pass --drop-last" in start(2, variant(BATCH_NORM), **settings).failed()
    assert "step 4" in start(2, variant(BATCH_NORM), out="dropped", drop_last=True, **settings).succeeded()


def test_tensor_datasets_and_their_subsets_give_the_batches_of_a_list(start, variant, tmp_path):
    source = """
        from torch.utils.data import Subset, TensorDataset
        def load_data(options):
            whole = Samples(0, 60, False)
            rows = Subset(Subset(TensorDataset(torch.arange(60), whole.x, whole.y), range(59, 3, -1)), [-1, *range(40)])
            return {"train": %s}
        def step(model, batch):
            return toy.step(model, dict(zip(("id", "x", "y"), batch)))
    """
    start(2, variant(source % "rows", name="fast"), out="fast", **BASE).succeeded()
    start(1, variant(source % "[rows[i] for i in range(41)]", name="slow"), out="slow", **BASE).succeeded()
    assert_same_run(tmp_path / "fast", tmp_path / "slow")


def test_a_bucket_too_large_to_copy_still_brings_the_counters(start, variant, tmp_path):
    task = variant("""
        def build_model(options, spec):
            model = Model(options)
            model.ballast = nn.Parameter(torch.zeros(2**23))
            return model
    """)
    settings = BASE | {"max_steps": 3, "val_samples": 0}
    model = plain_loop(recorded_batches(start, tmp_path, **settings), plain_sgd)
    start(2, task, **settings).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict() | {"ballast": torch.zeros(2**23)})
