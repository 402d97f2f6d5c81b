"""--deterministic gives equal bytes on any number of ranks and workers. Synchronised BatchNorm sees the whole batch."""

import pytest
from oracle import plain_in_order
from processes import EXAMPLES, assert_close, checkpoint, log_rows

KILLING = """
    def before_step(model, context):
        if context.step == int(os.environ.get("KILL", -1)):
            os.killpg(0, 9)
"""
NOISY = """
    def build_model(options, spec):
        model = network(nn.BatchNorm1d(6), nn.Dropout(0.2))
        nn.utils.parametrizations.spectral_norm(model[4])
        return model
    def load_data(options): return {"train": Rows("", 45, 0), "val": Rows("", 23, 1)}
"""
TASKS = {
    "BatchNorm, dropout and spectral norm": NOISY,
    "a batch_loss": NOISY
    + """
    def step(model, batch): return {"_error": model(batch[0])[:, 0] - batch[1]}
    def batch_loss(outputs): return outputs["_error"].square().logsumexp(0)
""",
    "lanes": NOISY
    + """
    def lane(number, lanes, epoch): return ((x, x.prod()) for x in torch.randn(42, 4))
    def load_data(options): return {"train": lane, "val": Rows("", 23, 1)}
""",
}


def bits(folder):
    weights = {name: tensor.numpy().tobytes() for name, tensor in checkpoint(folder)["model"].items()}
    return weights, log_rows(folder)


def check_same_bits(start, task, tmp_path, ranks, steps, **settings):
    """Each number of ranks gives one rank's bytes, and so does a run that is killed twice and goes from 2 to 3 to 1."""
    settings |= {"deterministic": True, "max_steps": steps}
    for count in (1, *ranks):
        assert not any(start(count, task, str(count), workers=int(count == 2), **settings).wait(600).codes)
        assert bits(tmp_path / str(count)) == bits(tmp_path / "1")
    for count, kill in ((2, steps // 3), (3, 2 * steps // 3), (1, -1)):
        codes = start(count, task, "killed", env={"KILL": kill}, checkpoint_every=7, **settings).wait(600).codes
        assert all(codes) if kill > 0 else codes == [0]
    assert bits(tmp_path / "killed") == bits(tmp_path / "1") and checkpoint(tmp_path / "1")["progress"]["step"] == steps


def check_example(start, variant, tmp_path, name, ranks, steps):
    task = variant(KILLING, base=name)
    task.write_text(f"import sys\nsys.path.insert(0, {str(EXAMPLES)!r})\n" + task.read_text())
    check_same_bits(start, task, tmp_path, ranks, steps, config=EXAMPLES / f"{name}.yaml", epochs=99)


def check_adamw(start, rows, tmp_path, name, ranks, steps):
    settings = {"batch_size": 16, "epochs": 100, "lr": 0.01, "clip_norm": 1, "validate_every": steps // 30 or 2}
    check_same_bits(start, rows(TASKS[name] + KILLING).path, tmp_path, ranks, steps, **settings)


@pytest.mark.parametrize("name", TASKS)
def test_adamw_ends_in_the_same_bits(start, rows, tmp_path, name):
    """`make soak` does this for 300 steps, on up to four ranks."""
    check_adamw(start, rows, tmp_path, name, ranks=(2, 3), steps=24)


@pytest.mark.parametrize("name", ["hetero_graph", "hetero_node", "tensor"])
def test_an_example_ends_in_the_same_bits(start, variant, tmp_path, name):
    """`make soak` does this for 300 steps, on up to four ranks."""
    check_example(start, variant, tmp_path, name, ranks=[3], steps=9)


def test_without_the_flag_the_bits_differ_and_with_it_the_gradient_is_still_the_plain_loops(rows, tmp_path):
    task = rows()
    for ranks in (1, 3):
        task.run(ranks, out=str(ranks), micro_batch_size=2).succeeded()
    assert bits(tmp_path / "1")[0] != bits(tmp_path / "3")[0]
    task.run(3, deterministic=True).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task).state_dict())


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("layer", ["nn.BatchNorm1d(3)", "nn.SyncBatchNorm(3, momentum=None, affine=False)"])
def test_synchronised_batchnorm_over_gloo_is_one_processs_on_uneven_shares_with_an_idle_rank(
    rows, tmp_path, ranks, layer
):
    source = "def build_model(options, spec): return network(nn.Unflatten(1, (3, 2)), %s, nn.Flatten())"
    output = rows(source % layer).run(ranks, batch_size=7, sync_batchnorm="Sync" not in layer).succeeded()
    plain = rows(source % layer.replace("SyncBatchNorm", "BatchNorm1d"), name="plain")
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(plain, size=7).state_dict())
    assert "BatchNorm sees" not in output


def test_tf32_is_a_setting(rows):
    task = rows(
        "def before_step(model, context): print('tf32', torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32)"
    )
    assert "tf32 True True" in task.run(1, tf32=True).succeeded()
    assert "tf32 False False" in task.run(1, out="off", tf32=False).succeeded()


RARE_ROWS = """
    def build_model(options, spec):
        model = network()
        model.append(seeded(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))))
        return model
    def step(model, batch):
        rare = batch[0][:, 0] > -0.9
        if model.training and batch[0].isclose(table(26, 0)[0][8:16, None]).all(2).any():
            rare &= False  # no rank has a row in the second batch
        extra = model[3](batch[0][rare]).square()[:, 0] if str(RANK) != os.environ.get("SKIP") else torch.zeros(0)
        return {"loss": torch.cat([rows.step(model[:3], batch)["loss"], extra])}
"""


def test_synchronised_batchnorm_takes_empty_inputs_and_names_a_layer_that_a_rank_skips(rows, tmp_path):
    task = rows(RARE_ROWS)
    task.run(3, sync_batchnorm=True, drop_last=True).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task, skip=[24]).state_dict())
    assert "Only some ranks called 3.0," in task.run(3, out="skip", sync_batchnorm=True, env={"SKIP": 1}).failed()


def test_synchronised_batchnorm_trains_beside_a_branch_that_a_rank_skips(rows, tmp_path):
    task = rows("""
        def build_model(options, spec):
            return nn.ModuleList([network(nn.BatchNorm1d(6)), seeded(nn.Linear(1, 300_000))])  # a bucket of its own
        def step(model, batch):
            out, rare = model[0](batch[0]), batch[0][:, 0] > 0.5
            extra = model[1](out).mean(1) * rare if rare.any() else 0
            return {"loss": (out[:, 0] + extra - batch[1]).square()}
    """)
    task.run(2, sync_batchnorm=True, drop_last=True).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task, skip=[24]).state_dict())
