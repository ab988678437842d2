"""How large a rewrite may grow."""

from dataclasses import dataclass

from operators.ir import require
from operators.ir.decline import SizeDecline, WeightDecline
from operators.ir.kinds import RECURRENT, SCATTER_CHAIN

# Past these the rewrite itself would run out of memory or time, so no option lifts them.
MOST_VALUES = 1 << 26  # of one new constant
MOST_LAYERS = 50_000  # for one node

LAYERS_PER_NODE, LAYERS_PER_LOOP = 250, 1000
WEIGHT_FACTOR, SPARE_WEIGHTS = 10, 250_000
LIFT = "--all-dla allows it"


@dataclass(frozen=True)
class Budget:
    """What is in proportion for one model. Forms ask before they allocate."""

    values: int = MOST_VALUES  # in all constants of the result
    lifted: bool = True  # only the hard limits decline

    def layers_for(self, op: str) -> int:
        return LAYERS_PER_LOOP if op in (*RECURRENT, SCATTER_CHAIN) else LAYERS_PER_NODE

    def reserve(self, values: int) -> None:
        """Declines a new constant of this size, unless it is affordable."""
        require(values <= MOST_VALUES, f"it would need {values:,} weights, above the limit of {MOST_VALUES:,}")
        reason = f"it would need {values:,} weights, above this model's budget of {self.values:,}: {LIFT}"
        require(self.lifted or values <= self.values, reason, WeightDecline)

    def reserve_optional(self, values: int) -> None:
        """For a form that is only quicker than another: it must leave room for those that have no other."""
        require(4 * values <= min(self.values, MOST_VALUES), "its weights are out of proportion")

    def admit_layers(self, op: str, layers: int, about: str = "") -> None:
        require(layers <= MOST_LAYERS, f"it would become {about}{layers:,} layers, above the limit of {MOST_LAYERS:,}")
        reason = f"it would become {about}{layers:,} layers, above the budget of {self.layers_for(op):,}: {LIFT}"
        require(self.lifted or layers <= self.layers_for(op), reason, SizeDecline)
