"""A buffer of any size keeps the updates that a plain loop gives it, or the task is refused."""

import pytest
import torch
from oracle import plain_in_order
from processes import assert_close, checkpoint

QUEUE = """
    def build_model(options, spec):
        model = network()
        model.bank, model.cursor = nn.Buffer(torch.zeros(2**17, 4)), nn.Buffer(torch.tensor(0))  # 2 MiB
        return model
    def step(model, batch):
        loss = rows.step(model, batch)["loss"] * (1 + model.bank[:80].sum().tanh())
        if model.training:
            model.bank[model.cursor + torch.arange(len(loss))] = batch[0]
            model.cursor += len(loss)
        return {"loss": loss}
"""


def in_parts(step, batch, size):
    """The joined outputs of a batch's micro-batches."""
    parts = [step(part) for part in zip(*(column.split(size) for column in batch), strict=True)]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


@pytest.mark.parametrize("batch_loss", ["", "    def batch_loss(outputs): return outputs['loss'].mean()"])
def test_a_large_queue_keeps_each_micro_batchs_keys_once(rows, tmp_path, batch_loss):
    task = rows(QUEUE + batch_loss)
    task.run(1, micro_batch_size=2).succeeded()
    model = plain_in_order(
        task, loss=lambda model, batch, _: in_parts(lambda part: task.step(model, part), batch, 2)["loss"].mean()
    )
    assert model.cursor == 3 * 26
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())


def test_a_large_queue_is_refused_where_its_updates_would_be_lost(rows):
    task = rows(QUEUE)
    assert "updates bank from the samples" in task.run(1, micro_batch_size=2, deterministic=True).failed()
    assert "replicas differ in ['bank']" in task.run(2, out="two").failed()


def test_nan_in_a_large_buffer_reaches_no_checkpoint_and_its_step_can_be_skipped(rows, tmp_path):
    task = rows("""
        def build_model(options, spec):
            model = network()
            model.codebook = nn.Buffer(torch.zeros(2**19))  # 2 MiB
            return model
        def step(model, batch):
            loss = rows.step(model, [batch[0], batch[1] - model.codebook[0]])["loss"]
            if model.training:
                model.codebook.lerp_(batch[1].mean(), 0.1)
            return {"loss": loss}
    """)
    assert "not finite in step 3" in task.run(1, env={"NAN": "train:17"}, checkpoint_every=1).failed()
    assert checkpoint(tmp_path / "run")["model"]["codebook"].isfinite().all()
    task.run(1, env={"NAN": "train:17"}, skip_bad_steps=3).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task, skip=[16]).state_dict())


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_buffer_that_batch_loss_updates_is_kept_under_accumulation(rows, tmp_path, deterministic):
    task = rows("""
        MODELS = []
        def build_model(options, spec):
            MODELS.append(network())
            MODELS[-1].centre = nn.Buffer(torch.zeros(()))
            return MODELS[-1]
        def step(model, batch): return {"_out": model(batch[0] + model.centre)[:, 0], "_y": batch[1]}
        def batch_loss(outputs):
            loss = (outputs["_out"] - outputs["_y"] + MODELS[-1].centre).square().mean()
            if loss.requires_grad:
                MODELS[-1].centre.lerp_(outputs["_y"].mean(), 0.3)
            return loss
    """)
    task.run(2, micro_batch_size=2, deterministic=deterministic).succeeded()
    model = plain_in_order(task, loss=lambda model, batch, _: task.batch_loss(task.step(model, batch)))
    assert model.centre.abs() > 0.1
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_sparse_buffer_and_a_cache_of_each_ranks_own_size_survive_unfreezing(rows, tmp_path, deterministic):
    task = rows("""
        def build_model(options, spec):
            model = network()
            model.graph, model.cache = nn.Buffer(torch.eye(4).to_sparse()), nn.Buffer(torch.ones(0), persistent=False)
            return model
        def before_step(model, context): model[0].requires_grad_(context.step >= 2)
        def step(model, batch):
            model.cache = torch.ones(100 + RANK)
            return rows.step(model, [(model.graph @ batch[0].T).T, batch[1]])
    """)
    task.run(2, micro_batch_size=2, deterministic=deterministic).succeeded()
    model = plain_in_order(task, before=lambda model, step: model[0].requires_grad_(step >= 2))
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 removed TorchScript")
def test_a_scripted_part_trains_from_weights_and_buffers_that_only_rank_zero_loaded(rows, tmp_path, deterministic):
    task = rows("""
        class Centred(nn.Module):
            def __init__(self):
                super().__init__()
                self.centre, self.layer = nn.Buffer(torch.zeros(4)), seeded(nn.Linear(4, 4))
            def forward(self, x): return self.layer(x - self.centre)
        def build_model(options, spec):
            model = nn.Sequential(torch.jit.trace(Centred(), torch.ones(1, 4)), torch.jit.script(network()))
            if RANK == 0:
                model[0].centre.fill_(0.5)
                model[0].layer.weight.data *= 2
            return model
    """)
    task.run(2, micro_batch_size=2, deterministic=deterministic).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task).state_dict())
