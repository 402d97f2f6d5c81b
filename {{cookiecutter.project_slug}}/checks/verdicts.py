"""How a check ends, other than with the line that says what held."""


class Failure(Exception):
    """The text says what differs and, where that is known, why."""


class NotChecked(Exception):
    """The text says why the check could not be made."""
