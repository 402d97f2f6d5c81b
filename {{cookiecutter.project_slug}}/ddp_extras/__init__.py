"""Rare features for train.py, one in each module. None imports train.py, so they work in a script of your own too."""

import os

if os.name == "nt":
    raise SystemExit("This project needs POSIX signals and file locks, which Windows lacks. Use WSL.")


class UserError(Exception):
    """Its message says what to do, so it is shown without a traceback."""
