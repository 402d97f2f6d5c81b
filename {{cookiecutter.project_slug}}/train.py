"""Train a task with DistributedDataParallel, to the same result on any number of processes.

    python train.py                                  one process, on an accelerator if there is one
    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py
    python train.py --task my_task.py --help         every setting

The task (see `Task`) gives the data, the model and the loss. Results agree within float rounding, and at one
--micro-batch-size so do dropout and augmentation. The limits: BatchNorm, and a loss that couples samples, see one
micro-batch; running statistics are rank 0's; synchronised BatchNorm depends on the ranks; GPU kernels may vary.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from engine.checkpoints import read_checkpoint
from engine.errors import Stopped
from engine.evaluation import evaluate
from engine.progress import judge_row
from engine.run import Run, is_finished, log_row, prepare, save, save_and_stop
from engine.settings import read_flags, read_settings
from engine.world import World


def main(argv: Sequence[str] | None = None) -> None:
    with World() as world:
        flags = read_flags(sys.argv[1:] if argv is None else argv)
        task, config, options = read_settings(flags, home=Path(__file__).parent)
        world.join(config.device, config.timeout)
        run = prepare(task, config, options, world)
        if is_finished(run):
            early = run.progress.step < run.plan.total_steps
            why = "It stopped early, by --patience." if early else "Raise --epochs or --max-steps to extend it."
            return world.say(f"The run in {config.out_dir} is finished. {why}")
        world.catch_stop_signals(config.max_hours)
        train(run)
        test(run)


def train(run: Run) -> None:
    loader, progress = run.loaders["train"], run.progress
    if progress.step:
        validate_and_save(run)  # it may have been stopped between a step and its validation
    run.model.train()
    while not run.plan.is_over(progress):
        loader.sampler.set_epoch(progress.step // run.plan.epoch_steps)  # or every epoch has the same order
        loader.sampler.steps = range(progress.step, run.plan.total_steps)
        # groupby reads one micro-batch ahead, so the next is fetched and copied while the device is still busy.
        for _, micro_batches in groupby(loader, key=lambda micro: micro.step):
            for micro in micro_batches:
                run.trainer.forward_backward(micro)
            loss, rate = run.trainer.update()
            run.reporter.step(loss, rate)
            validate_and_save(run)
            if run.plan.is_over(progress):
                break


def validate_and_save(run: Run) -> None:
    """Do what is due after this step. A stop comes before validation, which the resumed run then catches up on."""
    step, every, has_val = run.progress.step, run.config.checkpoint_every, "val" in run.loaders
    row_due = run.plan.needs_row(run.progress)
    if run.trainer.stop:
        save_and_stop(run)
    if step == 1 or (every and step % every == 0 and not row_due):  # step 1 shows early that saving works
        save(run)
    if row_due:
        validates = has_val and (run.plan.validates_at(step) or step == run.plan.total_steps)
        scores = evaluate(run.model, run.task, run.loaders["val"], run.config) if validates else {}
        if scores is None:
            save_and_stop(run)
        row = log_row(run, scores)
        save(run, best=(validates or not has_val) and judge_row(row, run.progress, run.config, has_val))
        run.reporter.row(row)


def test(run: Run) -> None:
    rows = run.progress.rows
    if "test" in run.loaders:
        best = read_checkpoint(run.folder.path / "best.pt", run.world)
        run.model.load_state_dict(best["model"])
        if (scores := evaluate(run.model, run.task, run.loaders["test"], run.config)) is None:
            raise Stopped(f"Stopped while testing. To finish, repeat the command with --out-dir {run.folder.path}")
        rows = [*rows, {"step": best["progress"]["step"], **scores}]
        run.reporter.row(rows[-1])
    if run.world.rank == 0:
        with run.world.watchdog.patience("saving"):
            run.folder.write_log(run.constants["settings"], rows)
    run.world.say(f"Done. The weights and the log are in {run.folder.path}")


if __name__ == "__main__":
    main()
