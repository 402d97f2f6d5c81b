"""All that train.py calls. It imports this module as `extras`."""
# ruff: noqa: F401

from ddp_extras.adapting import adapt_model, adapt_run, claim_folder, decay_groups, extend, has_drawn
from ddp_extras.advice import explain_error
from ddp_extras.changes import fit_checkpoint
from ddp_extras.checkpoints import read_checkpoint
from ddp_extras.exact_sums import ExactSums
from ddp_extras.lifeline import Lifeline
from ddp_extras.schedules import other_schedulers
from ddp_extras.settings import RareSettings
from ddp_extras.settings_checks import checked_options
from ddp_extras.task_checks import check_task, checking_files
