"""The errors that users see."""


class InputError(Exception):
    """Wrong usage or bad input. The message is one line that names the cause and the remedy."""
