"""A task with any mix of traits matches a plain loop, or is refused by name. `make soak` tries 300."""

import pytest
import torch
import traits as mixes
from processes import assert_close, checkpoint, log_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*scheduler.step")


def check_mix(start, tmp_path, seed):
    """Return whether it trained."""
    traits = mixes.draw(seed)
    settings = {
        "batch_size": traits.batch_size,
        "epochs": 2,
        "max_steps": traits.total,
        "shuffle": False,
        "decay_every": 1,
    }
    settings |= {
        "schedule": traits.schedule.replace("own", "cosine"),
        "clip_norm": traits.clip,
        "ema_decay": traits.average,
        "scheduler_every": traits.every,
        "best_by": "val_last/margin",
        "best_mode": "max",
    }
    refusals = ["make them with sparse=False"] * (traits.part == "sparse" and traits.optimizer == "adamw")
    refusals += ["from the samples that it sees", "The replicas differ in ['state']"] * (traits.buffer == "local")
    # The plain loop updates a buffer once a batch. Under accumulation, only --deterministic does the same.
    accumulates = any(traits.micro) or traits.ranks[0] > traits.ranks[1] or traits.source == "sized"
    settings["deterministic"] = accumulates and traits.buffer in ("counter", "spectral", "local")
    for ranks, micro, stop in zip(traits.ranks, traits.micro, (traits.stop, -1), strict=True):
        env = {"TRAITS": seed, "STOP": stop}
        job = start(
            ranks, "traits", str(seed), env=env, micro_batch_size=micro, workers=traits.workers, **settings
        ).wait()
        if any(refusal in job.output for refusal in refusals):
            assert all(job.codes)
            return False
        assert job.codes == [75 if stop > 0 else 0] * ranks, f"{traits}\n{job.output}"
    try:
        model, samples = mixes.plain_loop(traits), mixes.Task(traits).samples
        assert_close(checkpoint(tmp_path / str(seed))["model"], model.state_dict())
        for name, scored in {"val_first": samples[:2], "val_last": samples[-3:]}.items():
            logits = model(torch.stack([x for x, _ in scored]))
            margin = (logits[:, 0] - logits[:, 1]).mean().item()
            assert_close(log_rows(tmp_path / str(seed))[-1][f"{name}/margin"], margin)
    except AssertionError as error:
        raise AssertionError(f"{seed}: {traits}") from error
    return True


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.quick] * (seed < 6)) for seed in range(47)])
def test_a_random_mix_matches_a_plain_loop_or_is_refused_by_name(start, tmp_path, seed):
    traits = mixes.draw(seed)
    assert check_mix(start, tmp_path, seed) or traits.buffer == "local" or traits.part == "sparse"


def test_the_mixes_that_run_here_have_every_trait():
    drawn = [mixes.draw(seed) for seed in range(47)]
    assert all({getattr(traits, name) for traits in drawn} == set(values) for name, values in mixes.CHOICES.items())
    kinds = {(traits.has_queue, traits.order, traits.every, traits.is_full_graph) for traits in drawn}
    assert [len(set(values)) for values in zip(*kinds, strict=True)] == [2, 3, 3, 2]
