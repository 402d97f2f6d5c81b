"""Smoke catches each broken task with the right diagnosis, and flags no correct one."""

import pytest

BROKEN = {
    "unseeded split": (
        """
        def load_data(options):
            everything, order = Samples(0, 60, False), np.random.default_rng().permutation(60)
            return {"train": [everything[i] for i in order[:45]], "val": [everything[i] for i in order[45:]]}
        """,
        "unseeded generator",
    ),
    "layers in set order": (
        """
        def build_model(options, spec):
            model = Model(options)
            model.extra = nn.ModuleDict([(name, nn.Linear(2, 2)) for name in set("abcdefghij")])
            return model
        """,
        "in the order of a set",
    ),
    "private generator in the model": (
        """
        NOISE = torch.Generator().manual_seed(0)
        def step(model, batch):
            return toy.step(model, batch | {"x": batch["x"] + torch.rand(batch["x"].shape, generator=NOISE)})
        """,
        "first differ from one process at step 1, in micro-batch|the model draws from a private generator",
    ),
    "private generator in the data": (
        """
        NOISE = np.random.default_rng(0)
        class Noisy(Samples):
            def __getitem__(self, index):
                return super().__getitem__(index) | {"x": self.x[index] + NOISE.random()}
        def load_data(options):
            return {"train": Noisy(0, 53, False)}
        """,
        "in the content of micro-batch|dataset or collate function draws from a private generator",
    ),
    "data that depends on the rank": (
        "def load_data(options): return {'train': Samples(int(os.environ.get('RANK', 0)), 53, False)}",
        "depends on the rank",
    ),
    "loss that depends on the rank": (
        """
        def step(model, batch):
            ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
            outputs = toy.step(model, batch)
            return outputs | {"loss": outputs["loss"] / ranks}
        """,
        "step 1, in micro-batch 0's loss|depends on the rank (get_world_size)",
    ),
    "detached loss": (
        "def step(model, batch): return {'loss': toy.step(model, batch)['loss'].detach()}",
        "depends on no parameter",
    ),
    "detached loss that asks for a gradient": (
        "def step(model, batch): return {'loss': toy.step(model, batch)['loss'].detach() + 0 * model.head.bias.sum()}",
        "a detached loss",
    ),
    "a mean in a tensor of one element": (
        "def step(model, batch): return {'loss': toy.step(model, batch)['loss'].mean()[None]}",
        "shape [1] for 4 samples and for 5|a mean or sum in step",
    ),
    "state outside the state dict": (
        """
        def step(model, batch):
            model.calls = getattr(model, "calls", 0) + model.training
            return toy.step(model, batch | {"x": batch["x"] * min(1, model.calls / 50)})
        """,
        "state outside the state dict (calls)",
    ),
    "validation inside train": (
        "def load_data(options): return {'train': Samples(0, 53, False), 'val': list(Samples(0, 53, False))[40:]}",
        "100% of the val samples are in train too",
    ),
}

CORRECT = {
    "BatchNorm, dropout, Adam and a config for GPUs": (
        """
        def build_model(options, spec):
            model = Model(options)
            model.body.extend([nn.Linear(8, 8), nn.LazyBatchNorm1d(), nn.SyncBatchNorm(8)])  # a bias with no true gradient
            model.unused, model.dead = nn.Linear(1, 1), nn.LazyLinear(1)
            return model
        """,
        "--dropout 0.3 --augment --precision fp16 --batch-size 65536 --sync-batchnorm --drop-last --device cuda --lr 3 "
        "--warmup-steps 1000 --workers 16 --compile --best-by val/f1 --best-mode max",
        "never reached, so frozen: dead.weight, dead.bias|no gradient on this slice: unused.weight, unused.bias",
    ),
    "a model kept in evaluation mode": (
        """
        def build_model(options, spec): return nn.Linear(4, 1)
        def step(model, batch): return {"loss": model.eval()(batch["x"]).square()}
        """,
        "",
        "one process trains",
    ),
    "a contrastive loss with weighted draws and repeated samples": (
        """
        def load_data(options):
            few = list(torch.arange(6.0)[None].T)  # with a stride, as a column from pandas has
            return {"train": few * 9, "val": few}
        def sample_weights(data): return [1, 2] * 27
        def build_model(options, spec): return nn.Sequential(nn.Flatten(), nn.LazyLinear(4))
        def step(model, batch):
            one, other = (model(batch + torch.randn_like(batch)) for _ in range(2))
            return {"loss": nn.functional.cross_entropy(one @ other.T, torch.arange(len(one)), reduction="none")}
        """,
        "--allow-local",
        "by weight",
    ),
}


def smoke(start, variant, source, args=""):
    task = variant(source)
    task.write_text(task.read_text().replace("RANK = int(os.environ.get('RANK', 0))\n", ""))
    return start(script="smoke.py", task=task, out=None, device=None, args=args.split()).wait(120)


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_task_is_caught_and_diagnosed(start, variant, name):
    source, expected = BROKEN[name]
    output = smoke(start, variant, source).failed()
    assert output.endswith("smoke: FAILED\n") and all(part in output for part in expected.split("|")), output


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_task_raises_no_false_alarm(start, variant, name):
    source, args, expected = CORRECT[name]
    output = smoke(start, variant, source, args).succeeded()
    assert "smoke: PASSED" in output and all(part in output for part in expected.split("|")), output
    assert "note  the loss" not in output


def test_a_loss_that_may_be_broadcast_or_unmasked_gets_a_note(start, variant):
    source = """
        def build_model(options, spec): return nn.Linear(4, 1)
        def step(model, batch):
            loss = (model(batch["x"][:, 0]) - batch["x"][:, 1, 0]).square()
            return {"loss": loss, "weight": loss > loss.min()}
    """
    output = smoke(start, variant, source, "--allow-local").succeeded()
    assert "note  the loss is n by n" in output and 'note  the loss is not 0 where "weight" is' in output


def test_two_smoke_runs_at_once_do_not_collide(start):
    jobs = [start(script="smoke.py", out=None) for _ in range(2)]
    assert all("smoke: PASSED" in job.wait(120).succeeded() for job in jobs)
