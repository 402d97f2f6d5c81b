"""Habits from ordinary scripts. Each trains as in a plain loop, or is named with advice that the test then follows."""

import pytest
import torch
from oracle import plain_in_order, plain_val_loss
from processes import assert_close, checkpoint, log_rows
from torch_geometric.nn import GATConv, GCNConv, GraphConv, HANConv, HeteroConv

from ddp_extras.advice import explain_error
from ddp_extras.notices import model_notices


def assert_plain(tmp_path, task, out="run", **loop):
    model = plain_in_order(task, **loop)
    assert_close(checkpoint(tmp_path / out)["model"], model.state_dict())
    return model


def explained(function):
    with pytest.raises(Exception) as caught:
        function()
    return explain_error(caught.value).splitlines()[-1]


def test_a_loss_that_batch_loss_ignores_is_refused_even_if_its_width_varies(rows):
    task = rows("""
        def step(model, batch): return {"loss": model(batch[0]) * batch[1], "_out": model(batch[0])}
        def batch_loss(outputs): return outputs["_out"].var()
    """)
    assert "batch_loss never reads" in task.run(1, micro_batch_size=3).failed()


def test_a_criterion_that_pools_its_count_is_refused_until_it_runs_as_one_process(rows, tmp_path):
    task = rows("""
        from contextlib import nullcontext
        import ddp_extras.gathering
        def criterion(errors, objects):  # as in detection libraries
            count = objects.sum()
            if torch.distributed.is_initialized():
                torch.distributed.all_reduce(count)
                count = count / torch.distributed.get_world_size()
            return (errors * objects).sum() / count
        def step(model, batch):
            objects = 1 + 4.0 * (batch[0][:, 0] > 0)
            with ddp_extras.gathering.as_one_process() if "ADVISED" in os.environ else nullcontext():
                return {"loss": criterion(rows.step(model, batch)["loss"], objects), "count": objects.sum()}
    """)
    assert "with ddp_extras.gathering.as_one_process():" in task.run().failed()
    task.run(3, env={"ADVISED": 1}).succeeded()
    assert_close(log_rows(tmp_path / "run")[-1]["val/loss"], plain_val_loss(task, assert_plain(tmp_path, task)))


def test_a_collective_in_step_meets_its_peers_in_a_validation_with_uneven_shares(rows, tmp_path):
    task = rows("""
        def step(model, batch):
            ranks = torch.ones(2)
            if torch.distributed.is_initialized():
                torch.distributed.all_reduce(ranks)
            return rows.step(model, batch) | {"ranks": ranks}
    """)
    task.run(3, micro_batch_size=2).succeeded()  # four micro-batches to validate
    row = log_rows(tmp_path / "run")[-1]
    assert_close([row["val/loss"], row["val/ranks"]], [plain_val_loss(task, assert_plain(tmp_path, task)), 3.0])


def test_layerdrop_beside_synchronised_batchnorm_names_the_layer(rows):
    task = rows("""
        def build_model(options, spec): return nn.ModuleList(nn.BatchNorm1d(4) for _ in range(4))
        def step(model, batch):
            kept = [layer for number, layer in enumerate(model) if number == 0 or torch.rand(()) > 0.3]
            return {"loss": nn.Sequential(*kept)(batch[0]).square()}
    """)
    assert "Only some ranks called" in task.run(sync_batchnorm=True, drop_last=True).failed()


def test_state_in_a_plain_attribute_or_a_private_generator_is_named_once_and_a_constant_is_not(rows):
    task = rows("""
        import numpy
        NOISE = numpy.random.default_rng(0) if "PRIVATE" in os.environ else numpy.random
        class Jittered(Rows):
            def __getitem__(self, index): return self.x[index] + float(NOISE.random()), self.y[index]
        def load_data(options): return {"train": Jittered("train", 26, 0)}
        def build_model(options, spec):
            model = network()
            model.constant, model[0].mean = torch.ones(4), torch.zeros(4)
            model.memory = nn.Buffer(torch.zeros(4), persistent=False)
            return model
        def step(model, batch):
            model.latest = batch[0]
            if "PRIVATE" in os.environ:
                model[0].mean = model[0].mean.lerp(batch[0].mean(0), 0.1)
                model.memory += batch[0][0]
            return rows.step(model, batch)
    """)
    output = task.run(env={"PRIVATE": 1}, workers=2, epochs=1).succeeded()
    assert output.count("ranks do not share: 0.mean, memory. ") == output.count("has a random generator") == 1
    output = task.run(1, out="advised", epochs=1).succeeded()
    assert "do not share" not in output and "random generator" not in output


def test_hanconv_is_named_where_batches_are_split_and_so_are_float16_weights():
    def notices(model, micro_batch_size):
        config = type("Config", (), {"batch_size": 8, "micro_batch_size": micro_batch_size})
        return "".join(model_notices(model, set(model.parameters()), config, 2))

    model = HANConv(3, 4, (["a"], [("a", "to", "a")]))
    assert "HANConv" in notices(model, 4) and not notices(model, 8)
    assert "Call .float()" in notices(model.half(), 8)


def test_a_hidden_state_is_refused_in_step_and_carried_by_after_step_over_ranks_and_a_resume(rows, tmp_path):
    task = rows("""
        def build_model(options, spec):
            model = seeded(nn.ModuleList([nn.GRUCell(4, 4), network()]))
            model.hidden = nn.Buffer(torch.zeros(8, 4))
            return model
        def load_data(options): return {"train": TensorDataset(*table(26, 0), torch.arange(26) % 8)}
        def step(model, batch):
            hidden = model[0](batch[0], model.hidden[batch[2]])
            if "ADVISED" not in os.environ:  # as the plain loop does too
                model.hidden[batch[2]] = hidden.detach()
            return rows.step(model[1], [hidden, batch[1]]) | {"_hidden": hidden, "_row": batch[2]}
        if "ADVISED" in os.environ:
            def after_step(model, outputs, context): model.hidden[outputs["_row"]] = outputs["_hidden"]
    """)
    assert "after_step" in task.run(out="refused").failed()
    task.run(3, env={"ADVISED": 1}, max_steps=5, micro_batch_size=2).succeeded()
    task.run(2, env={"ADVISED": 1}).succeeded()
    assert_plain(tmp_path, task)


def test_weights_from_the_first_batch_are_refused_in_step_and_can_be_set_in_before_step(rows, tmp_path):
    task = rows("""
        def build_model(options, spec):
            model = network()
            model.is_set = nn.Buffer(torch.tensor(False))
            return model
        def step(model, batch):
            if not model.is_set:
                model[0].bias.data -= model[0](batch[0]).detach().mean(0)
                model.is_set.fill_(True)
            return rows.step(model, batch)
        def before_step(model, context):
            if context.step == 0 and "ADVISED" in os.environ:
                step(model, context.data["train"][:8])
        load_data = tensors
    """)
    assert "context.data" in task.run(out="refused").failed()
    task.run(3, env={"ADVISED": 1}, micro_batch_size=2).succeeded()
    assert_plain(tmp_path, task)


def test_a_collate_function_that_needs_pairs_is_told_how_to_get_them(rows, tmp_path):
    task = rows("""
        def load_data(options): return {"train": Rows("train", 14, 0)}
        def mix(samples): return [x.lerp(x[torch.arange(len(x)) ^ 1], 0.3) for x in torch.utils.data.default_collate(samples)]
        def build_collate(options, data, split): return mix
    """)
    assert "A batch is split before it is collated" in task.run().failed()
    task.run(micro_batch_size=2).succeeded()
    assert_plain(tmp_path, task)


def test_build_model_may_download_in_place(rows, tmp_path):
    task = rows(f"""
        from pathlib import Path
        FILE, TRIED = Path({str(tmp_path)!r}) / "weights.pt", Path({str(tmp_path)!r}) / "tried"
        def build_model(options, spec):
            if RANK == 0 and not FILE.exists():
                FILE.write_bytes(b"PK")
                while not TRIED.exists(): time.sleep(0.01)
                torch.save(network().state_dict(), FILE)
            while not FILE.exists(): time.sleep(0.01)
            model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
            try: model.load_state_dict(torch.load(FILE))
            finally: TRIED.touch()
            return model
    """)
    task.run().succeeded()
    assert_plain(tmp_path, task)


def test_a_task_that_parses_the_command_line_is_told_to_use_options(rows, variant, start):
    parsing = variant("import argparse\nargparse.ArgumentParser().parse_args()", "rows")
    assert "a dataclass named Options" in start(1, parsing).failed()


def test_named_validation_sets_need_a_best_by_whose_failure_is_a_floating_point_error(rows, project, start, tmp_path):
    task = rows(
        "def load_data(options): return {name: Rows(name, 9, len(name)) for name in ('train', 'val_a', 'val_bb')}"
    )
    assert "Pass --best-by val_a/loss or val_bb/loss." in task.run(1).failed()
    sweep = tmp_path / "sweep.py"
    sweep.write_text(
        f"import sys\nsys.path.insert(0, {str(project)!r})\nimport train\n"
        "try: train.main()\nexcept FloatingPointError as error: print(error)"
    )
    output = start(2, task.path, script=sweep, env={"NAN": "val_bb:6"}, best_by="val_bb/loss").succeeded()
    assert output.count("The loss of val_bb sample 6 is not finite.") == 2


def test_torchs_errors_on_old_habits_end_with_their_fix():
    if not torch.cuda.is_available():
        assert explained(torch.ones(1).cuda).startswith("Delete .cuda()")
    half, scaler = torch.nn.Linear(1, 1).half(), torch.amp.GradScaler("cpu")
    scaler.scale(half(torch.ones(1).half()).float()).backward()
    assert "call .float()" in explained(lambda: scaler.unscale_(torch.optim.SGD(half.parameters())))
    table = torch.nn.Embedding(2, 2, sparse=True)
    table(torch.tensor(0)).sum().backward()
    assert "sparse=False" in explained(torch.optim.AdamW(table.parameters(), fused=True).step)


@pytest.mark.filterwarnings("ignore:There exist node types")
def test_the_advice_on_self_loops_works_to_the_letter():
    def run(layer):
        x, relation = {"a": torch.ones(2, 3), "b": torch.ones(1, 3)}, ("a", "to", "b")
        return HeteroConv({relation: layer})(x, {relation: torch.tensor([[1], [0]])})["b"].shape

    assert explained(lambda: run(GATConv(3, 4))) == "Pass add_self_loops=False to your GATConv."
    assert "Use GraphConv" in explained(lambda: run(GCNConv(3, 4)))
    assert run(GATConv(3, 4, add_self_loops=False)) == run(GraphConv(3, 4)) == (1, 4)
