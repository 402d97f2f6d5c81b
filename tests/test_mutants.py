"""The tests can fail: each classic DDP mistake, put into train.py, is caught by the test that guards against it."""

import shutil

import pytest
import test_equivalence as equivalence
import test_lazy as lazy


def against_the_plain_loop(start, tmp_path):
    equivalence.test_ranks_match_the_plain_loop_in_weights_and_scores(start, tmp_path, 3, {})


def with_a_time_out(start, tmp_path):
    equivalence.test_ranks_match_the_plain_loop_in_weights_and_scores(start, tmp_path, 3, {"timeout": 3})


MUTANTS = {  # edits to the recipe, as a user would make them
    "no set_epoch": (
        "sampler.set_epoch(epoch)",
        "pass",
        equivalence.test_every_sample_is_used_once_an_epoch_in_a_new_order,
    ),
    "a padded sampler": (
        "    loader = training_loader(",
        "    padding = -len(sampler.order()) % world.size\n"
        "    sampler.order = lambda exact=sampler.order: torch.cat([exact(), exact()[:padding]])\n"
        "    loader = training_loader(",
        against_the_plain_loop,
    ),
    "a per-rank mean": (
        "loss = loss_sum / tally.expected_items",
        "loss = loss_sum / micro.size / tally.expected_items * micro.global_size / run.world.size",
        against_the_plain_loop,
    ),
    "no all-reduce": ("nullcontext() if micro.is_last else ddp.no_sync()", "ddp.no_sync()", against_the_plain_loop),
    "no search for unused parameters": ("find_unused_parameters=True", "find_unused_parameters=False", with_a_time_out),
    "no warm-up": (
        "    warm_up(model, run)\n",
        "",
        lazy.test_the_lazy_hetero_request_trains_on_two_ranks_as_a_plain_pyg_loop_does,
    ),
    # And two in the library.
    "stock graph batching": (
        "[pad_graph(graph, schema) for graph in graphs], **pyg_options)",
        "graphs)",
        lazy.test_rare_relations_and_branches_are_reached_and_dead_ones_named,
    ),
    "no reseeding": (
        'reseed(self.run.config.seed, "compute", micro.step, micro.number, device=world.device)',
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
    compile(mutant, "train.py", "exec")
    (project / "train.py").write_text(mutant)
    with pytest.raises(AssertionError) as caught:
        guard(start, tmp_path)
    assert "NameError" not in str(caught.value) and "still running" not in str(caught.value)
