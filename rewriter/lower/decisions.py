"""What lowering starts from: the prepared model, and the decisions that the search has made about it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from operators.ir import Hold
from operators.ir.graph import Dim
from rewriter.frontend.file import Model
from rewriter.job import Job
from rewriter.lower.driver.policy import Policy
from rewriter.lower.int8.coarse import Evidence
from rewriter.lower.interface.edges import Cut
from rewriter.lower.interface.state import State, Storage
from rewriter.targets.dla import DlaTarget
from rewriter.targets.select import Target


@dataclass(frozen=True)
class Prepared:
    """What is the same for every candidate."""

    job: Job
    target: Target
    policy: Policy
    model: Model  # in float, without Q/DQ nodes if --int8 is given
    start: Cut  # its graph, after DeepStream's input gains were added
    states: Sequence[State]
    byte_pictures: frozenset[str] = frozenset()  # the uint8 inputs that are to enter INT8 without loss
    traced_shapes: Mapping[str, Sequence[Dim]] = field(default_factory=dict)  # with the batch that constants hold

    @property
    def dla(self) -> DlaTarget | None:
        return self.target if isinstance(self.target, DlaTarget) else None


@dataclass(frozen=True)
class Decisions:
    """All that the rewrite depends on. Nodes are named by their labels in the prepared graph."""

    int8_layouts: bool = False  # whether forms and layouts are chosen by their time in INT8 or in FP16
    storage: tuple[tuple[State, Storage | None], ...] = ()  # the states that DLA keeps; None leaves one's shape alone
    on_gpu: frozenset[tuple[str, Hold]] = frozenset()  # the nodes that stay on the GPU as they are, and why
    core: frozenset[str] | None = None  # for --split, the nodes that are rewritten for DLA; None means all
    coarse: tuple[tuple[str, Evidence], ...] = ()  # the GELUs and norms that get a form as fine as INT8 resolves

    def holding(self, labels: Iterable[str], hold: Hold) -> "Decisions":
        """Returns these decisions with further nodes on the GPU. A node keeps its hold, unless this one is stricter."""
        held = dict(self.on_gpu)
        held |= {label: hold for label in labels if label not in held or hold.float32 > held[label].float32}
        return replace(self, on_gpu=frozenset(held.items()))


@dataclass(frozen=True)
class Upgrades:
    """What INT8 spends time on for accuracy. Tensors are named by the labels of the nodes that they came from."""

    fp16: frozenset[str] = frozenset()
    rescaled: frozenset[str] = frozenset()  # they may get a Scale layer beside them, so that they can be equalised
    copies: frozenset[tuple[str, int]] = frozenset()  # how often the span that starts there holds each channel

    def __or__(self, other: "Upgrades") -> "Upgrades":
        return Upgrades(self.fp16 | other.fp16, self.rescaled | other.rescaled, self.copies | other.copies)
