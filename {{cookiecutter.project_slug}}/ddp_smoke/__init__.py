"""The checks of smoke.py. They run the real train.py on a wrapped task, and patch nothing.

A check returns the line that says what held, or raises one of these.
"""


class Failure(Exception):
    """The text says what differs and, where that is known, why."""


class NotChecked(Exception):
    """The text says why the check could not be made."""
