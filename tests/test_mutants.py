"""The tests can fail: each classic DDP mistake, put into train.py, is caught by the test that guards against it."""

import shutil

import pytest
import test_equivalence as equivalence
import test_lazy as lazy
from processes import EXAMPLES


def against_the_plain_loop(start, tmp_path):
    equivalence.test_ranks_match_the_plain_loop_in_weights_and_scores(start, tmp_path, 3, {})


def with_a_time_out(start, tmp_path):
    equivalence.test_ranks_match_the_plain_loop_in_weights_and_scores(start, tmp_path, 3, {"timeout": 3})


MUTANTS = {  # edits to train.py, as a user would make them
    "no set_epoch": (
        "loader.sampler.set_epoch(progress.epoch)",
        "pass",
        equivalence.test_every_sample_is_used_once_an_epoch_in_a_new_order,
    ),
    "a padded sampler": (
        "self.split.order(self.epoch, self.shuffle)",
        "self.split.order(self.epoch, self.shuffle).repeat(2)[: len(self.split) + -len(self.split) % job.size]",
        against_the_plain_loop,
    ),
    "a per-rank mean": (
        "loss_sum * (ranks / expected_items)",
        "loss_sum * (ranks / expected_items) / micro.size * micro.global_size / job.size",
        against_the_plain_loop,
    ),
    "no all-reduce": (
        "nullcontext() if micro is micro_batches[-1] else ddp.no_sync()",
        "ddp.no_sync()",
        against_the_plain_loop,
    ),
    "no search for unused parameters": ("find_unused_parameters=True", "find_unused_parameters=False", with_a_time_out),
    "no warm-up": (
        "warm_up_on_splits(objective, splits, config.micro_batch_size, context)",
        "[]",
        lazy.test_the_lazy_hetero_request_trains_on_two_ranks_as_a_plain_pyg_loop_does,
    ),
    "stock graph batching": (
        "padded = list(map(self.pad, graphs))",
        "return Batch.from_data_list(graphs)",
        lazy.test_rare_relations_and_branches_are_reached_and_dead_ones_named,
    ),
    "no reseeding": (
        'seed_everything(self.seed, "compute", micro.step, micro.number)',
        "pass",
        equivalence.test_dropout_and_augmentation_do_not_depend_on_ranks_or_workers,
    ),
}


@pytest.fixture
def project(project, tmp_path):
    return shutil.copytree(project, tmp_path / "mutant")


@pytest.mark.quick
def test_each_mutation_still_applies():
    source = (EXAMPLES.parent / "train.py").read_text()
    assert [name for name, (before, _, _) in MUTANTS.items() if source.count(before) != 1] == []


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_caught(project, start, tmp_path, name):
    before, after, guard = MUTANTS[name]
    source = (project / "train.py").read_text()
    assert before in source
    mutant = source.replace(before, after)
    compile(mutant, "train.py", "exec")
    (project / "train.py").write_text(mutant)
    with pytest.raises(AssertionError) as caught:
        guard(start, tmp_path)
    assert "NameError" not in str(caught.value) and "still running" not in str(caught.value)
