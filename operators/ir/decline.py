"""How a rewrite says no."""


class Decline(Exception):
    """A precondition of a rewrite does not hold. The message is the reason that the user sees."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Decline(reason)
