"""The settings that only the extras read. train.py's Config inherits them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class RareSettings:
    # Rare settings, from ddp_extras/
    init_from: Path | None = None  # a checkpoint or state dict whose weights start a new run
    init_partial: bool = False  # skip and list the tensors of --init-from that do not fit
    accept_changes: bool = False  # resume although settings or data have changed, and record that
    max_hours: float | None = None  # save and stop after this long, to be resumed
    keep: int = 0  # how many of the newest checkpoints to keep as step-N.pt
    save_trained_only: bool = False  # leave frozen weights that build_model gives out of checkpoints
    micro_batch_budget: float | None = None  # largest size of a forward pass: padded tokens, or nodes and edges
    pack_gb: float = 2.0  # largest split of in-memory graphs to copy for fast batching
    skip_bad_steps: int = 0  # how many steps to skip whose samples are unreadable or not finite
    ema_decay: float | None = None  # validate and predict with a moving average of the weights
    weight_decay_on: Literal["all", "matrices"] = "all"  # matrices leaves out norms and biases
    decay_every: int = 10  # step: epochs between drops; plateau: validations without improvement before a drop
    decay_factor: float = 0.1  # what each drop multiplies the learning rate by
    allow_local: bool = False  # accept a loss or buffers that depend on how the batch is split
    sync_batchnorm: bool = False  # BatchNorm over all ranks
    deterministic: bool = False  # the same bits on any number of processes, at some cost in speed
    tf32: bool | None = None  # TF32 on NVIDIA GPUs (torch's choice: in convolutions only)
    compile: bool = False  # torch.compile the training step


MAY_CHANGE_ON_RESUME = """init_partial accept_changes max_hours micro_batch_budget skip_bad_steps keep save_trained_only
    allow_local compile""".split()
