"""Smoke catches each broken task with the right diagnosis, and flags no correct one.

A case runs only the checks that it is about. `make soak` runs the whole command on each.
"""

import re
import shutil
import sys
import textwrap
from typing import NamedTuple

import pytest
from processes import ROOT, Job, command, flags
from test_editing import BACKWARD, DIFFS, apply

RANKS = "two_ranks same_result"
IN_ONE_PROCESS = "lazy_parameters separate_splits batch_and_halves on_an_accelerator plain_gradient learning"
EVERY = f"{IN_ONE_PROCESS} {RANKS} resume checkpoint"


class Case(NamedTuple):
    source: str  # what it changes in its base task. Smoke must name a line that ends with "# here".
    checks: str
    expected: str  # parts of the output, with | between them. It has FAIL exactly where this has.
    flags: str = ""
    base: str = "rows"
    edit: str = ""  # of train.py


GRAPHS = """
    from torch_geometric.data import Data, HeteroData, TemporalData
    from torch_geometric.nn import GCNConv, SGConv, TransE, global_add_pool
    X = table(60, 0)[0]
    EDGES = torch.arange(60).view(2, 30)
"""
MASKED = (
    GRAPHS
    + """
    GRAPH = Data(x=X, edge_index=EDGES, train_mask=torch.arange(60) < 40, val_mask=torch.arange(60) >= 40)
    def build_model(options, spec): return SGConv(-1, 1, cached=True)
    def step(model, graph, context):
        edges = graph.adj_t if "adj_t" in graph else graph.edge_index
        return {"loss": (model(graph.x, edges) - 1)[graph[f"{context.split}_mask"]].square()}
"""
)
LINKS = (
    GRAPHS
    + """
    def load_data(options):
        links = {"train": EDGES[:, :20], "val": EDGES[:, %s]}
        return {name: Data(x=X, edge_index=EDGES, edge_label_index=part) for name, part in links.items()}
    def step(model, graph): return {"loss": model(graph.x)[graph.edge_label_index].prod(0).square()}
"""
)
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
HALVES_AGREE = "ok    a batch gives the loss and gradient that its halves give"
RIGHT_GRADIENT = "ok    the optimizer gets the gradient"
LEARNS = "ok    through the real loop"
MATCHES = "two ranks match one process"
RESUMES = "resumes on one, and matches too"
SCORES = "gives the logged scores"
STEP_LR = "def build_scheduler(optimizer, config): return torch.optim.lr_scheduler.StepLR(optimizer, 10)"

BROKEN = {
    "unseeded split": Case(
        """
        def load_data(options):
            everything, order = Samples(0, 60, False), np.random.default_rng().permutation(60)
            return {"train": [everything[i] for i in order[:45]]}
        """,
        RANKS,
        "FAIL  two ranks|unseeded generator",
        base="toy",
    ),
    "private generator in the model": Case(
        """
        NOISE = torch.Generator().manual_seed(0)
        def step(model, batch):
            return rows.step(model, [batch[0] + torch.rand(batch[0].shape, generator=NOISE).to(batch[0]), batch[1]])
        """,
        RANKS,
        "FAIL  same result|from one process at step 1, in micro-batch|the model uses a generator of its own",
    ),
    "private generator in the data": Case(
        """
        NOISE = np.random.default_rng(0)
        class Noisy(Samples):
            def __getitem__(self, index):
                return super().__getitem__(index) | {"x": self.x[index] + NOISE.random()}
        def load_data(options):
            return {"train": Noisy(0, 53, False)}
        """,
        RANKS,
        "FAIL  same result|in the content of micro-batch|dataset or collate function uses a generator of its own",
        base="toy",
    ),
    "data that depends on the rank": Case(
        "def load_data(options): return {'train': Rows('', 26, int(os.environ.get('RANK', 0)))}",
        RANKS,
        "FAIL  two ranks|depends on the rank",
    ),
    "loss that depends on the rank": Case(
        "def step(model, batch): return {'loss': rows.step(model, batch)['loss'] / torch.distributed.get_world_size()}",
        RANKS,
        "FAIL  same result|step 1, in micro-batch 0's loss|depends on the rank (get_world_size)",
    ),
    "state outside the state dict": Case(
        """
        def step(model, batch):
            model.calls = getattr(model, "calls", 0) + model.training
            return rows.step(model, [batch[0] * min(1, model.calls / 50), batch[1]])
        """,
        f"{RANKS} resume checkpoint",
        "FAIL  same result|FAIL  resume|FAIL  checkpoint|state outside the state dict (calls)",
    ),
    "a hidden cause gets no guess, and hides no other check": Case(
        "def before_step(model, context): model[0].bias.data += 0.01 * ('SMOKE_FOLDER' in os.environ)",
        f"{RANKS} resume checkpoint",
        f"FAIL  same result|FAIL  resume|{SCORES}",
    ),
    "a sample that a worker reads otherwise": Case(
        """
        class Noisy(Rows):
            def __getitem__(self, index):
                return self.x[index] + (torch.utils.data.get_worker_info() is not None), self.y[index]
        def load_data(options): return {"train": Noisy("", 26, 0)}
        """,
        f"{RANKS} resume",
        "FAIL  same result|in the content of micro-batch|FAIL  resume|2 loader worker",
        "--workers 4",
    ),
    "detached loss": Case(
        "def step(model, batch): return {'loss': rows.step(model, batch)['loss'].detach()}",
        EVERY,
        "FAIL  one process|depends on no parameter",
    ),
    "detached loss that asks for a gradient": Case(
        "def step(model, batch): return {'loss': rows.step(model, batch)['loss'].detach() + 0 * model[0].bias.sum()}",
        "learning",
        "FAIL  learning|a detached loss",
    ),
    "a learning rate that stays 0": Case(
        "def build_scheduler(optimizer, config): return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0)",
        "learning",
        "FAIL  learning|a learning rate of 0",
    ),
    "a scheduler for epochs, which only the real run would use up": Case(
        STEP_LR,
        "",
        "FAIL  one process|of 400. If it counts epochs, pass --scheduler-every epoch",
        "--epochs 100 --batch-size 8",
    ),
    "a mean in a tensor of one element": Case(
        "def step(model, batch): return {'loss': rows.step(model, batch)['loss'].mean()[None]}",
        "",
        "FAIL  one process|shape [1] for 4 samples and for 5|a mean or sum in step",
    ),
    "a fault in metrics, which a real run meets only after an epoch": Case(
        "def metrics(outputs): return {'f1': outputs['_labels'].mean()}", "", "FAIL  one process|KeyError: '_labels'"
    ),
    "a late unfreezing that no optimizer holds": Case(
        """
        def build_model(options, spec): return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), network())
        def build_optimizer(model, config): return torch.optim.SGD(model[1].parameters(), config.lr)
        def before_step(model, context): model[0].requires_grad_(context.epoch >= 900)
        """,
        "",
        "FAIL  one process|unfrozen, but no optimizer holds it",
        "--epochs 1000",
    ),
    "validation inside train": Case(
        "def load_data(options): return {'train': Rows('', 26, 0), 'val': Rows('', 7, 1), 'val_old': list(Rows('', 26, 0))[20:]}",
        "separate_splits",
        "FAIL  separate splits|100% of the val_old samples are in train too",
    ),
    "two folders with other transforms that overlap": Case(
        FOLDERS % ("a", 30), "separate_splits", "FAIL  separate splits|15 of the val samples"
    ),
    "validation links that are training links": Case(
        LINKS % ":10", "separate_splits", "FAIL  separate splits|10 of 10 of the val links"
    ),
    "in-batch negatives": Case(
        """
        def step(model, batch):
            hidden = model[0](batch[0])
            scores = hidden @ hidden.T  # here
            return {"loss": -scores.log_softmax(1).diagonal()}
        """,
        "batch_and_halves",
        COUPLED,
    ),
    "in-batch negatives behind a random mask, with another loss in validation": Case(
        """
        def step(model, batch):
            if not model.training:
                return rows.step(model, batch)
            x = batch[0]
            masked = x * (torch.arange(4, device=x.device) != torch.randint(4, (len(x), 1), device=x.device))
            scores = model[0](x) @ model[0](masked).T  # here
            return {"loss": -scores.log_softmax(1).diagonal()}
        """,
        "batch_and_halves",
        COUPLED,
    ),
    "a mean added to each item, behind BatchNorm and dropout": Case(
        """
        def build_model(options, spec): return network(nn.BatchNorm1d(6), nn.Dropout(0.5))
        def step(model, batch):
            return {"loss": rows.step(model, batch)["loss"] + model(batch[0])[batch[0][:, 0] > -0.5].square().sum() / 9}
        """,
        "batch_and_halves",
        COUPLED,
    ),
    "a token mean, expanded": Case(
        "def step(model, batch): return {'loss': (model(batch[0]) - batch[0])[batch[0] > -1].square().mean().expand(len(batch[0]))}",
        "batch_and_halves",
        COUPLED,
    ),
    "nodes pooled into the wrong graphs": Case(
        GRAPHS
        + """
    def load_data(options): return {"train": [HeteroData(z={"x": X[n : n + 1 + n % 3]}, a={"x": X[: 1 + n % 2]}, y=X[n, :1]) for n in range(40)]}
    def step(model, batch):
        owners = torch.cat([batch[kind].batch for kind in sorted(batch.node_types)])
        return {"loss": (global_add_pool(model(torch.cat(list(batch.x_dict.values()))), owners)[:, 0] - batch.y).square()}
""",
        "batch_and_halves",
        COUPLED,
    ),
    "a term that couples samples only in the run's last steps": Case(
        """
        def step(model, batch, context):
            spread = model(batch[0]).var()  # here
            return {"loss": rows.step(model, batch)["loss"] + (context.step > 900) * spread}
        """,
        "batch_and_halves",
        COUPLED,
        "--epochs 1000",
    ),
    "a tensor made on the CPU": Case(
        "def step(model, batch):\n    offset = torch.zeros(4)\n    return rows.step(model, [batch[0] + offset, batch[1]])  # here",
        "on_an_accelerator",
        "FAIL  on an accelerator|device=x.device",
    ),
    "a tensor made on the CPU in after_step": Case(
        "def after_step(model, outputs, context):\n    outputs['loss'][:1] + torch.zeros(4)  # here",
        "on_an_accelerator",
        "FAIL  on an accelerator|device=x.device",
    ),
    "a layer in a plain list": Case(
        """
        def build_model(options, spec):
            model = network()
            model.more = [nn.Linear(4, 4)]
            return model
        def step(model, batch):
            x = model.more[0](batch[0])  # here
            return rows.step(model, [x, batch[1]])
        """,
        "on_an_accelerator",
        "FAIL  on an accelerator|nn.ModuleList",
    ),
    "NumPy on a GPU's tensor": Case(
        "def step(model, batch):\n    batch[1].cpu().numpy()\n    batch[1].numpy()  # here\n    return rows.step(model, batch)",
        "on_an_accelerator",
        "FAIL  on an accelerator|Call .cpu() first",
    ),
    "a batch that cannot be moved": Case(
        """
        class Own:
            def __init__(self, samples): self.x, self.y = torch.utils.data.default_collate(samples)
        def build_collate(options, data, split): return Own
        def step(model, batch):
            return {"loss": (model(batch.x)[:, 0] - batch.y).square()}  # here
        """,
        "on_an_accelerator",
        "FAIL  on an accelerator|make the batch a dict, tuple or dataclass",
    ),
    "a loop that halves the gradient, and then clips it": Case(
        "",
        "plain_gradient",
        "FAIL  plain gradient|gets 0.5 times",
        "--clip-value 0.01",
        edit=DIFFS["Add a setting"] + "@@\n+            loss_sum = loss_sum / 2\n" + BACKWARD,
    ),
    "a loop that never clears the gradient": Case(
        "", "plain_gradient", "FAIL  plain gradient", edit="-            model.zero_grad()\n"
    ),
}

CORRECT = {
    "BatchNorm, dropout, Adam and a config for GPUs": Case(
        """
        def build_model(options, spec):
            model = Model(options)
            model.body.extend([nn.Linear(8, 8), nn.LazyBatchNorm1d(), nn.SyncBatchNorm(8)])  # a bias with no true gradient
            model.unused, model.dead = nn.Linear(1, 1), nn.LazyLinear(1)
            return model
        """,
        EVERY,
        "never reached, so frozen: dead.weight, dead.bias|no gradient on this slice: unused.weight, unused.bias"
        f"|{HALVES_AGREE}|{RIGHT_GRADIENT}|{LEARNS}|{RESUMES}|{SCORES}",
        "--dropout 0.3 --augment --precision fp16 --batch-size 65536 --sync-batchnorm --drop-last --device cuda --lr 3 "
        "--warmup-steps 1000 --workers 16 --compile --best-by val/f1 --best-mode max",
        base="toy",
    ),
    "a model kept in evaluation mode": Case(
        "def step(model, batch): return rows.step(model.eval(), batch)", IN_ONE_PROCESS, f"{HALVES_AGREE}|{LEARNS}"
    ),
    "a local contrastive loss with weighted and repeated samples": Case(
        """
        def load_data(options):
            few = list(torch.arange(6.0)[None].T)  # with a stride, as a column from pandas has
            return {"train": few * 9, "val": few}
        def sample_weights(data): return [1, 2] * 27
        def build_model(options, spec): return nn.Sequential(nn.Flatten(), nn.LazyLinear(4))
        def step(model, batch):
            one, other = (model(batch + torch.randn_like(batch)) for _ in range(2))
            return {"loss": -(one @ other.T).log_softmax(1).diagonal()}
        """,
        f"separate_splits batch_and_halves {RANKS}",
        f"by weight|its own duplicates|--allow-local accepts|{MATCHES}",
        "--allow-local",
    ),
    "a loss that may be broadcast or unmasked": Case(
        """
        def step(model, batch):
            loss = (model(batch[0]) - batch[1]).square()
            return {"loss": loss, "weight": loss > loss.min()}
        """,
        "",
        'note  the loss is n by n|note  the loss is not 0 where "weight" is',
    ),
    "activation checkpointing with dropout": Case(
        """
        from torch.utils.checkpoint import checkpoint
        def build_model(options, spec): return network(nn.Dropout(0.3))
        def step(model, batch):
            x = nn.functional.dropout(batch[0], 0.3, model.training)
            return {"loss": (checkpoint(model, x, use_reentrant=False)[:, 0] - batch[1]).square()}
        """,
        "batch_and_halves",
        HALVES_AGREE,
    ),
    "a bf16 model": Case(
        """
        def build_model(options, spec): return network().bfloat16()
        def step(model, batch): return rows.step(model, [batch[0].bfloat16(), batch[1]])
        """,
        f"{IN_ONE_PROCESS} {RANKS}",
        f"{RIGHT_GRADIENT}|{MATCHES}",
    ),
    "synchronised BatchNorm with batch_loss": Case(
        """
        def build_model(options, spec): return network(nn.BatchNorm1d(6))
        def step(model, batch): return {"_guess": model(batch[0])[:, 0], "_truth": batch[1]}
        def batch_loss(outputs): return (outputs["_guess"] - outputs["_truth"]).var()
        """,
        IN_ONE_PROCESS,
        f"{HALVES_AGREE}|{RIGHT_GRADIENT}|{LEARNS}",
        "--sync-batchnorm",
    ),
    "a buffer that the model sums over the ranks": Case(
        """
        def build_model(options, spec):
            model = network()
            model.centre = nn.Buffer(torch.zeros(4))
            return model
        def step(model, batch):
            outputs, total = rows.step(model, [batch[0] - model.centre, batch[1]]), batch[0].sum(0)
            if model.training:
                torch.distributed.all_reduce(total)
                model.centre.lerp_(total / 10, 0.5)
            return outputs
        """,
        f"{RANKS} resume checkpoint",
        f"skip  same result|{RESUMES}|{SCORES}",
    ),
    "a loss that a queue makes rise on one batch": Case(
        """
        def build_model(options, spec):
            model = network()
            model.queue = nn.Buffer(torch.zeros(()))
            return model
        def step(model, batch):
            model.queue += model.training
            return {"loss": rows.step(model, batch)["loss"] + model.queue}
        """,
        "learning",
        "skip  learning|no clear fall",
    ),
    "a teacher that before_step moves, resumed where the short run skips ahead": Case(
        "def before_step(model, context): model[0].bias.data *= 0.99",
        f"{RANKS} resume",
        f"saved at step 3|{RESUMES}",
        "--drop-last",
    ),
    "a gradient that is mere rounding, and differs between processes": Case(
        """
        def build_model(options, spec):
            model = network()
            model.idle = nn.Parameter(torch.zeros(1))
            return model
        def step(model, batch):
            rounding = 1e-7 if "SMOKE_FOLDER" in os.environ else -1e-7
            return {"loss": rows.step(model, batch)["loss"] + rounding * model.idle}
        """,
        f"{RANKS} resume",
        f"{MATCHES}|{RESUMES}",
    ),
    "a loss that barely falls": Case("", "learning", "skip  learning|no clear fall", "--lr 1e-6"),
    "metrics that index the whole split": Case(
        """
        def load_data(options): return {"train": Rows("", 26, 0), "val": Rows("", 60, 1)}
        def metrics(outputs): return {"last": outputs["loss"][59]}
        """,
        "",
        "note  metrics() may need the whole split",
    ),
    "mixup, which needs even batches, and spectral norm": Case(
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
        f"batch_and_halves {RANKS} resume",
        f"note  training mixes samples|{MATCHES}|under --deterministic|{RESUMES}",
        "--drop-last",
    ),
    "TransE, which corrupts heads in one half of a batch, with no validation": Case(
        GRAPHS
        + """
    def load_data(options): return {"train": TensorDataset(*torch.randint(20, (3, 100)))}
    def build_model(options, spec): return TransE(20, 20, 8)
    def step(model, batch): return {"loss": model.loss(*batch), "count": len(batch[0])}
""",
        "batch_and_halves",
        "skip  batch and halves|note  training mixes samples",
    ),
    "two folders with other transforms that do not overlap": Case(
        FOLDERS % ("a", 45), "separate_splits", "val and train are disjoint"
    ),
    "other data, transformed otherwise": Case(FOLDERS % ("bb", 0), "separate_splits", "skip  separate splits"),
    "numbers that step looks up by split": Case(
        """
        def load_data(options): return {"train": torch.utils.data.DataLoader(range(26)), "val": torch.utils.data.DataLoader(range(7))}
        def step(model, numbers, context):
            return rows.step(model, [x.to(numbers.device)[numbers] for x in table(26, len(context.split))])
        """,
        "separate_splits",
        "skip  separate splits|are numbers",
    ),
    "other links to validate": Case(LINKS % "20:", "separate_splits", "ok    none of 10 val links"),
    "a list of one graph, and a layer that caches it": Case(
        MASKED + "    def load_data(options): return {'train': [GRAPH], 'val': [GRAPH]}",
        IN_ONE_PROCESS,
        f"val_mask and train_mask are disjoint|{LEARNS}",
    ),
    "one graph with a sparse adjacency": Case(
        MASKED
        + """
    from torch_geometric.transforms import ToSparseTensor
    def load_data(options): return dict.fromkeys(["train", "val"], ToSparseTensor(layout=torch.sparse_csr)(GRAPH))
    def build_model(options, spec): return GCNConv(-1, 1)
    def before_step(model, context): assert type(context.data["train"]) is Data
""",
        EVERY,
        f"val_mask and train_mask are disjoint|{RIGHT_GRADIENT}|{LEARNS}|{MATCHES}|{RESUMES}|{SCORES}",
    ),
    "events": Case(
        GRAPHS
        + """
    from torch_geometric.loader import TemporalDataLoader
    EVENTS = TemporalData(src=torch.arange(60), dst=torch.arange(60) % 7, t=torch.arange(60), msg=X)
    def load_data(options): return {"train": TemporalDataLoader(EVENTS[:45]), "val": TemporalDataLoader(EVENTS[45:])}
    def step(model, batch): return {"loss": (model(batch.msg)[:, 0] - batch.dst).square()}
""",
        "separate_splits batch_and_halves",
        f"none of 15 val samples|{HALVES_AGREE}",
        "--no-shuffle",
    ),
    "after_step, named splits, set_epoch and a scheduler for epochs": Case(
        f"""
        {STEP_LR}
        class Shifting(Rows):
            def set_epoch(self, epoch): self.x = table(100, 0)[0] + epoch
        def load_data(options): return {{"train": Shifting("", 100, 0), "val_a": Rows("", 7, 1), "test_b": Rows("", 7, 2)}}
        def build_model(options, spec):
            model = network()
            model.centre = nn.Buffer(torch.zeros(()))
            return model
        def step(model, batch): return rows.step(model, [batch[0] - model.centre, batch[1]]) | {{"_y": batch[1]}}
        def after_step(model, outputs, context):
            assert context.data["train"].y[context.samples].equal(outputs["_y"].cpu())
            model.centre.lerp_(outputs["_y"].mean(), 0.5)
        """,
        EVERY,
        f"trains and validates|none of 7 test_b|ok    on a pretend|{LEARNS}|weights and scores, in|{RESUMES}|{SCORES}",
        "--best-by val_a/loss --scheduler-every epoch --epochs 100",
    ),
    "an order of the task's own, in groups that batch_loss counts on": Case(
        """
        def load_data(options): return {"train": Rows("", 96, 0)}
        def sample_order(data, epoch): return torch.arange(96).view(8, 12)[torch.randperm(8)].flatten()
        def step(model, batch, context): return {"_guess": model(batch[0])[:, 0], "_group": torch.tensor(context.samples) // 12}
        def batch_loss(outputs):
            assert (outputs["_group"].view(-1, 12).diff() == 0).all()
            return outputs["_guess"].view(-1, 12).var(1).mean()
        """,
        f"plain_gradient learning {RANKS} resume",
        f"{RIGHT_GRADIENT}|{LEARNS}|{MATCHES}|{RESUMES}",
        "--batch-size 24",
    ),
    "a plateau scheduler that follows a rising score": Case(
        """
        def metrics(outputs): return {"fit": -outputs["loss"].mean()}
        def build_scheduler(optimizer, config): return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max")
        """,
        "learning",
        LEARNS,
        "--best-by val/fit --best-mode max",
    ),
    "what is fine on a GPU": Case(
        """
        DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
        def build_model(options, spec): return nn.ModuleList([nn.GRU(1, 2, batch_first=True), nn.Linear(2, 1)])
        def step(model, batch):
            x = batch[0] * torch.tensor(2.0) + torch.ones(4, device=batch[0].device) + torch.ones(4).to(DEVICE) + torch.ones(4).to(batch[0])
            lengths = (batch[1] > 0).long().cpu() + 2
            packed = nn.utils.rnn.pack_padded_sequence(x[torch.arange(len(x)), :, None], lengths, True, enforce_sorted=False)
            return {"loss": (model[1](model[0](packed)[1][0])[:, 0] - batch[1]).square()}
        """,
        "on_an_accelerator",
        "ok    on a pretend accelerator",
    ),
    "a loop with clip_grad_value_": Case(
        "", "plain_gradient", RIGHT_GRADIENT, "--clip-value 0.01", edit=DIFFS["Add a setting"]
    ),
}
CASES = BROKEN | CORRECT
OF_REAL_RANKS = {  # forked ranks share their order of sets, and have no pretend GPUs
    "layers in set order": Case(
        """
        def build_model(options, spec):
            model = nn.Linear(4, 1)
            model.extra = nn.ModuleDict([(name, nn.Linear(2, 2)) for name in set("abcdefghij")])
            return model
        """,
        "",
        "FAIL  two ranks|in the order of a set",
    ),
    "a hard-coded cuda:0": Case(
        """
        DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        def step(model, batch):
            return rows.step(model, [x.to(DEVICE) for x in batch])  # here
        """,
        "",
        "FAIL  two ranks|puts a tensor on cuda:0",
    ),
}


@pytest.fixture
def smoke(project, variant, tmp_path):
    """Check what a case expects, and return its output."""

    def smoke(case, is_whole=False):
        task, folder = variant(case.source, case.base), project
        task.write_text(task.read_text().replace("RANK = int(os.environ.get('RANK', 0))\n", ""))
        if case.edit:
            folder = shutil.copytree(project, tmp_path / "edited")
            apply(case.edit, folder / "train.py")
        script = folder / "smoke.py" if is_whole else ROOT / "tests" / "chosen_checks.py"
        job = Job(script, ["--task", task, *case.flags.split()], [{"PROJECT": folder, "CHECKS": case.checks}], tmp_path)
        output = job.wait(300).output
        assert job.codes == [int("FAIL" in case.expected)] and "smoke: " in output.splitlines()[-1], output
        lines = enumerate(task.read_text().splitlines(), 1)
        marked = [f"variant.py:{number}:" for number, line in lines if line.endswith("# here")]
        assert all(part in output for part in [*case.expected.split("|"), *marked]), output
        assert "smoke cannot make this check" not in output, output
        return output

    return smoke


@pytest.mark.parametrize("name", CASES)
def test_smoke_gives_the_right_verdict_and_cause(smoke, name):
    output = smoke(CASES[name])
    assert output.count("FAIL  ") == CASES[name].expected.count("FAIL  "), output
    assert "sorted()" not in output and ("no guess" not in name or "Likely cause" not in output), output
    assert ("note  the loss" in output) == ("note  the loss" in CASES[name].expected) or "contrastive" in name, output


@pytest.mark.parametrize("name", OF_REAL_RANKS)
def test_the_whole_command_finds_what_only_real_ranks_show(smoke, name):
    output = smoke(OF_REAL_RANKS[name], is_whole=True)
    assert output.count("FAIL  ") == 1, output


def test_smoke_checks_a_task_that_is_pasted_into_train_py(project, tmp_path):
    pasted = """
        @dataclass
        class Options:
            width: int = 2
        def load_data(options): return {"train": list(torch.randn(40, 1, 2)), "val": list(torch.randn(9, 1, 2))}
        def build_model(options, spec): return nn.Linear(2, options.width)
        def step(model, batch): return {"loss": model(batch[:, 0]).square() + model(batch).var()}
    """
    path = shutil.copytree(project, tmp_path / "pasted") / "train.py"
    path.write_text(path.read_text().replace("# ---- The task.", textwrap.dedent(pasted) + "# ---- The task."))
    env = {"PROJECT": path.parent, "CHECKS": EVERY}
    output = Job(ROOT / "tests" / "chosen_checks.py", ["--width", 3], [env], tmp_path).wait(120).failed()
    assert "trains and validates, with a loss per item (shape [4, 3])" in output and SCORES in output, output
    assert "FAIL  batch and halves" in output and output.count("FAIL  ") == 1, output


@pytest.mark.parametrize("args, cause", [("--precision fp8", "fp8"), ("--lr fast", "fast"), ("--bacth 3", "bacth")])
def test_a_bad_setting_is_refused_even_if_smoke_would_replace_it(start, args, cause):
    output = start(script="smoke.py", out=None, args=args.split()).failed()
    assert cause in output and output.endswith("smoke: FAILED\n") and "ok  " not in output, output


@pytest.mark.parametrize(
    "source",
    [
        "import torch\nmodel = torch.nn.Linear(1, 1)\n",
        "from torch.nn import *\ndef main(): Linear(1, 1).bias.backward()\nmain()\n",
        "import torch\ndef load_data(): ...\ndef build_model(): return torch.nn.Linear(1, 1)\n"
        "for step in range(2): build_model().bias.backward()\n",
    ],
    ids=["no functions", "a star import", "a task's names"],
)
def test_a_script_given_as_the_task_is_not_run(project, tmp_path, source):
    path = tmp_path / "mine.py"
    path.write_text("open('model.pt', 'w')\n" + source)
    output = Job(project / "smoke.py", flags(task=path), [{}], tmp_path).failed()
    assert f"python smoke.py -- torchrun --nproc_per_node=2 {path}" in output, output
    assert not (tmp_path / "model.pt").exists()


def test_a_command_is_examined_without_importing_torch_or_train_py(project, tmp_path):
    words = [sys.executable, "-B", "-X", "importtime", project / "smoke.py", "--gpus", 3, "--", "no-such-command"]
    done = command(*words, cwd=tmp_path, check=False)
    assert done.returncode == 2 and "no command `no-such-command`" in done.stdout
    assert not re.search(r"\| +(torch|train)$", done.stdout, re.MULTILINE)
