"""The tests can fail: each classic DDP mistake, put into the engine, is caught by the test that guards against it."""

import shutil

import pytest
import test_equivalence as equivalence
import test_lazy as lazy


def against_the_plain_loop(start, tmp_path):
    equivalence.test_ranks_match_the_plain_loop_in_weights_and_scores(start, tmp_path, 3, {})


MUTANTS = {
    "no set_epoch": (
        'seed_for(self.seed, "order", self.epoch)',
        'seed_for(self.seed, "order", 0)',
        equivalence.test_every_sample_is_used_once_an_epoch_in_a_new_order,
    ),
    "a padded sampler": (
        "self.length, self.micro_size = len(dataset),",
        "self.order = lambda: ExactSampler.order(self) % len(dataset)\n        self.length, self.micro_size = self.total_size,",
        against_the_plain_loop,
    ),
    "a per-rank mean": (
        "loss * self.scale,",
        "loss / max(count, 1) / micro.parts * self.scale * self.progress.unit,",
        against_the_plain_loop,
    ),
    "no warm-up": (
        "    if not lazy_names(model):\n        return\n",
        "    return\n",
        lazy.test_the_lazy_hetero_request_trains_on_two_ranks_as_a_plain_pyg_loop_does,
    ),
    "stock graph batching": (
        "[pad(graph, schema) for graph in graphs])",
        "graphs)",
        lazy.test_rare_relations_and_branches_are_reached_and_dead_ones_named,
    ),
    "no reseeding": (
        'reseed(config.seed, "compute", micro.step, micro.number, device=world.device)',
        "pass",
        equivalence.test_dropout_and_augmentation_do_not_depend_on_ranks_or_workers,
    ),
}


@pytest.fixture
def project(project, tmp_path):
    return shutil.copytree(project, tmp_path / "mutant")


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_caught(project, start, tmp_path, name):
    before, after, guard = MUTANTS[name]
    source = (project / "train.py").read_text()
    assert before in source
    mutant = source.replace(before, after)
    if name == "a per-rank mean":
        mutant = mutant.replace("1 / (self.scale * count)", "1.0")
    compile(mutant, "train.py", "exec")
    (project / "train.py").write_text(mutant)
    with pytest.raises(AssertionError) as caught:
        guard(start, tmp_path)
    assert "NameError" not in str(caught.value) and "still running" not in str(caught.value)
