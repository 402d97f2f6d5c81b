"""What smoke.py runs. `observer/` examines any command; the other modules check this project's task and train.py.

Those run the real train.py on a wrapped task. A check returns the line that says what held, or raises one of these.
"""


class Failure(Exception):
    """The text says what differs and, where that is known, why. Any further arguments are lines, as file:line."""


class NotChecked(Exception):
    """The text says why the check could not be made."""
