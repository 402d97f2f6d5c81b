"""Smoke catches each broken task with the right diagnosis, and flags no correct one."""

import shutil

import pytest
from processes import Job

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
    "a fault in metrics, which a real run meets only after an epoch": (
        "def metrics(outputs): return {'f1': outputs['_labels'].mean()}",
        "FAIL  one process|KeyError: '_labels'",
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
            return {"loss": nn.functional.cross_entropy(one @ other.T, torch.arange(len(one), device=one.device), reduction="none")}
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


def test_smoke_checks_a_task_that_is_pasted_into_train_py(project, tmp_path):
    pasted = """
@dataclass
class Options:
    width: int = 2


def load_data(options):
    return {"train": list(torch.randn(40, 1, 2)), "val": list(torch.randn(9, 1, 2))}


def build_model(options, spec):
    return nn.Linear(2, options.width)


def step(model, batch):
    return {"loss": model(batch[:, 0]).square() + model(batch).var()}


"""
    path = shutil.copytree(project, tmp_path / "pasted") / "train.py"
    path.write_text(path.read_text().replace("# ---- The task.", pasted + "# ---- The task."))
    output = Job(path.with_name("smoke.py"), ["--width", 3], [{}], tmp_path).wait(120).failed()
    assert "trains and validates, with a loss per item (shape [4, 3])" in output, output
    assert "FAIL  batch and halves" in output and output.count("FAIL  ") == 1, output


@pytest.mark.parametrize("args, cause", [("--precision fp8", "fp8"), ("--lr fast", "fast"), ("--bacth 3", "bacth")])
def test_a_bad_setting_is_refused_even_if_smoke_would_replace_it(start, variant, args, cause):
    output = smoke(start, variant, "", args).failed()
    assert cause in output and output.endswith("smoke: FAILED\n") and "ok  " not in output, output


GRAPHS = """
    from torch_geometric.data import Data, HeteroData, TemporalData
    from torch_geometric.nn import GCNConv, global_add_pool
    X = table(60, 0)[0]
"""
FOLDERS = """
    class Pictures(torch.utils.data.Dataset):
        def __init__(self, root, transform): self.root, self.transform, self.x = root, transform, table(60, len(root))
        def __len__(self): return 60
        def __getitem__(self, index): return self.transform(self.x[0][index]), self.x[1][index]
    def load_data(options):
        noisy, plain = Pictures("a", lambda x: x + torch.rand(4)), Pictures(%r, lambda x: x * 1)
        return {"train": torch.utils.data.Subset(noisy, range(45)), "val": torch.utils.data.Subset(plain, range(%d, 60))}
"""
COUPLED = "FAIL  batch and halves|batch_loss(outputs)"
VERDICTS = {  # a variant of rows.py, flags, and what smoke must say. It fails exactly where that has FAIL.
    "a contrastive loss": (
        "def step(model, batch):\n    hidden = model[0](batch[0])\n    return {'loss': -(hidden @ hidden.T).log_softmax(1).diagonal()}",
        "",
        COUPLED,
    ),
    "a mean added to each item, behind BatchNorm and dropout": (
        "def build_model(options, spec): return network(nn.BatchNorm1d(6), nn.Dropout(0.5))\n"
        "def step(model, batch): return {'loss': rows.step(model, batch)['loss'] + model(batch[0])[batch[0][:, 0] > -0.5].square().sum() / 9}",
        "",
        COUPLED,
    ),
    "a token mean, expanded": (
        "def step(model, batch): return {'loss': (model(batch[0]) - batch[0])[batch[0] > -1].square().mean().expand(len(batch[0]))}",
        "",
        COUPLED,
    ),
    "nodes pooled into the wrong graphs": (
        GRAPHS
        + """
    def load_data(options): return {"train": [HeteroData(z={"x": X[n : n + 1 + n % 3]}, a={"x": X[: 1 + n % 2]}, y=X[n, :1]) for n in range(40)]}
    def step(model, batch):
        owners = torch.cat([batch[kind].batch for kind in sorted(batch.node_types)])
        return {"loss": (global_add_pool(model(torch.cat(list(batch.x_dict.values()))), owners)[:, 0] - batch.y).square()}
""",
        "",
        COUPLED,
    ),
    "a term that couples samples only in the run's last steps": (
        "def step(model, batch, context):\n    late = context.step > 900\n"
        "    return {'loss': rows.step(model, batch)['loss'] + late * model(batch[0]).var()}",
        "--epochs 1000",
        COUPLED,
    ),
    "a rate that stays 0": (
        "def build_scheduler(optimizer, config): return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0)",
        "",
        "FAIL  learning|a rate of 0",
    ),
    "a late thaw that no optimizer holds": (
        "def build_model(options, spec): return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), network())\n"
        "def build_optimizer(model, config): return torch.optim.SGD(model[1].parameters(), config.lr)\n"
        "def before_step(model, context): model[0].requires_grad_(context.epoch >= 900)",
        "--epochs 1000",
        "FAIL  one process|unfrozen, but no optimizer holds it",
    ),
    "a hidden cause gets no guess, and hides no other check": (
        "def before_step(model, context): model[0].bias.data += 0.01 * (len(sys.argv) > 99 or 'SMOKE_FOLDER' in os.environ)",
        "",
        "FAIL  same result|FAIL  resume|ok    through the real loop",
    ),
    "a generator in a worker": (
        "import numpy as np\nclass Noisy(Rows):\n    def __getitem__(self, index):\n"
        "        x, y = super().__getitem__(index)\n        return x + (torch.utils.data.get_worker_info() is not None), y\n"
        "def load_data(options): return {'train': Noisy('', 26, 0)}",
        "--workers 4",
        "FAIL  same result|in the content of micro-batch|FAIL  resume",
    ),
    "two folders with other transforms that overlap": (
        FOLDERS % ("a", 30),
        "",
        "FAIL  separate splits|15 of the val samples",
    ),
    "two folders with other transforms that do not": (
        FOLDERS % ("a", 45),
        "--workers 1",
        "val and train are disjoint|1 loader worker",
    ),
    "other data, transformed otherwise": (FOLDERS % ("bb", 0), "", "skip  separate splits"),
    "one graph with masks": (
        GRAPHS
        + """
    GRAPH = Data(x=X, edge_index=torch.arange(60).view(2, 30), train_mask=torch.arange(60) < 40, val_mask=torch.arange(60) >= 40)
    def load_data(options): return {"train": [GRAPH], "val": [GRAPH]}
    def build_model(options, spec): return GCNConv(-1, 1)
    def step(model, batch, context): return {"loss": (model(batch.x, batch.edge_index) - 1)[batch[f"{context.split}_mask"]].square()}
""",
        "",
        "val_mask and train_mask are disjoint",
    ),
    "events": (
        GRAPHS
        + """
    from torch_geometric.loader import TemporalDataLoader
    EVENTS = TemporalData(src=torch.arange(60), dst=torch.arange(60) % 7, t=torch.arange(60), msg=X)
    def load_data(options): return {"train": TemporalDataLoader(EVENTS[:45]), "val": TemporalDataLoader(EVENTS[45:])}
    def step(model, batch): return {"loss": (model(batch.msg)[:, 0] - batch.dst).square()}
""",
        "--no-shuffle",
        "none of 15 val samples",
    ),
    "mixup, which needs even batches, and spectral norm": (
        """
    def build_model(options, spec):
        model = network()
        nn.utils.parametrizations.spectral_norm(model[0])
        return model
    def step(model, batch):
        if model.training:
            assert len(batch[0]) % 2 == 0
            share = float(__import__("numpy").random.beta(1, 1))
            batch = [share * part + (1 - share) * part.flip(0) for part in batch]
        return rows.step(model, batch)
""",
        "--drop-last",
        "note  training mixes samples|two ranks match one process",
    ),
    "buffers that the model pools over the ranks": (
        """
    def build_model(options, spec):
        model = network()
        model.centre = nn.Buffer(torch.zeros(4))
        return model
    def step(model, batch):
        outputs, total = rows.step(model, [batch[0] - model.centre, batch[1]]), batch[0].sum(0)
        if model.training:
            torch.distributed.all_reduce(total)
            model.centre.lerp_(total / 100, 0.5)
        return outputs
""",
        "",
        "skip  same result|resumed on two matches too",
    ),
    "a GPU's fault: a tensor made on the CPU": (
        "def step(model, batch):\n    offset = torch.zeros(4)\n    return rows.step(model, [batch[0] + offset, batch[1]])  # here",
        "",
        "FAIL  on an accelerator|device=x.device",
    ),
    "a GPU's fault: a layer in a plain list": (
        "def build_model(options, spec):\n    model = network()\n    model.more = [nn.Linear(4, 4)]\n    return model\n"
        "def step(model, batch):\n    x = model.more[0](batch[0])  # here\n    return rows.step(model, [x, batch[1]])",
        "",
        "FAIL  on an accelerator|nn.ModuleList",
    ),
    "a GPU's fault: NumPy": (
        "def step(model, batch):\n    fine = batch[1].cpu().numpy().mean()\n    largest = batch[1].numpy().max()  # here\n    return rows.step(model, batch)",
        "",
        "FAIL  on an accelerator|Call .cpu() first",
    ),
    "a GPU's fault: a batch that cannot be moved": (
        "class Own:\n    def __init__(self, samples): self.x, self.y = torch.utils.data.default_collate(samples)\n"
        "def build_collate(options, data, split): return Own\n"
        "def step(model, batch):\n    return {'loss': (model(batch.x)[:, 0] - batch.y).square()}  # here",
        "",
        "FAIL  on an accelerator|make the batch a dict, tuple or dataclass",
    ),
    "what is fine on a GPU": (
        """
    DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    def build_model(options, spec): return nn.ModuleList([nn.GRU(1, 2, batch_first=True), nn.Linear(2, 1)])
    def step(model, batch):
        x = batch[0] * torch.tensor(2.0) + torch.ones(4, device=batch[0].device) + torch.ones(4).to(DEVICE) + torch.ones(4).to(batch[0])
        lengths = (batch[1] > 0).long().cpu() + 2
        packed = nn.utils.rnn.pack_padded_sequence(x[torch.arange(len(x)), :, None], lengths, True, enforce_sorted=False)
        return {"loss": (model[1](model[0](packed)[1][0])[:, 0] - batch[1]).square()}
""",
        "",
        "ok    on a pretend accelerator",
    ),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_smoke_gives_the_right_verdict_and_cause(rows, start, name):
    source, flags, expected = VERDICTS[name]
    path = rows(source).path
    path.write_text(path.read_text().replace("RANK = int(os.environ.get('RANK', 0))\n", ""))
    output = start(1, path, None, "smoke.py", flags.split(), device=None).wait(120).output
    marked = [
        f"variant.py:{number}:"
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if line.endswith("# here")
    ]
    assert all(part in output for part in [*expected.split("|"), *marked]), output
    assert output.count("FAIL  ") == expected.count("FAIL  ") and ("smoke: PASSED" in output) == (
        "FAIL" not in expected
    ), output
    assert "sorted()" not in output and ("no guess" not in name or "Likely cause" not in output)
