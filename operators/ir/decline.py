"""How a rewrite says no. Code steers by a decline's type, and never by its text."""

SKIPPED = "left out by --skip"


class Decline(Exception):
    """A precondition of a rewrite does not hold. The message is the reason that the user sees."""


class BatchDecline(Decline):
    """The batch axis stands in the way, so the rewrite may succeed with the batch folded into other axes."""


class CompilerDecline(Decline):
    """TensorRT gives the layer to DLA's compiler, which fails on it. There is no fallback, so it must be pinned."""


class RangeDecline(Decline):
    """The form holds only on a range, which real inputs might show."""


class SizeDecline(Decline):
    """The form is out of proportion to what it replaces."""


class WeightDecline(SizeDecline):
    """It is so in its weights."""


def require(condition: object, reason: str, kind: type[Decline] = Decline) -> None:
    if not condition:
        raise kind(reason)


def require_same_batch(condition: object) -> None:
    require(condition, "DLA cannot move data across the batch axis", BatchDecline)


def detached(decline: Decline) -> Decline:
    """A copy to keep, without the traceback that holds every array of the attempt alive."""
    return type(decline)(*decline.args)
