"""What the parser's rules are written with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from onnx import TensorProto

from operators.ir import Node, Tensor
from rewriter.targets.tensorrt_table import NEVER, OLDEST
from rewriter.targets.version import Version

Check: TypeAlias = Callable[[Node], object]

HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
MAKE_STATIC = "make the shape static with --input-shape"


@dataclass(frozen=True)
class Rule:
    check: Check
    since: Version
    until: Version  # the first release without the problem
    remedy: str


@dataclass
class Rules:
    """One module's rules, by operator. An instance is the decorator that adds to them."""

    by_op: dict[str, list[Rule]] = field(default_factory=dict)

    def __call__(
        self, *ops: str, since: Version = OLDEST, until: Version = NEVER, remedy: str = ""
    ) -> Callable[[Check], Check]:
        def register(check: Check) -> Check:
            for op in ops:
                self.by_op.setdefault(op, []).append(Rule(check, since, until, remedy))
            return check

        return register


def shapes_differ(one: Tensor, other: Tensor, but: int | None = None) -> bool:
    """Returns whether two shapes are known to differ, ignoring dimensions of length `but`."""
    if one.shape is None or other.shape is None:
        return False
    pairs = zip(one.shape, other.shape, strict=False)
    static = [pair for pair in pairs if all(isinstance(dim, int) and dim != but for dim in pair)]
    return one.rank != other.rank or any(a != b for a, b in static)
