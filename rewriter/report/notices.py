"""What a reader must know besides the figures."""

from collections.abc import Collection, Iterator, Sequence

from operators.ir import Graph, bounds
from operators.registry import Registry
from rewriter.phrases import sample
from rewriter.report.findings import Assessment
from rewriter.results.report import Rewrite
from rewriter.targets.dla import DlaTarget
from rewriter.targets.tensorrt import TensorRtTarget


def of_target(target: DlaTarget | TensorRtTarget, graph: Graph, after: Assessment) -> Iterator[str]:
    if isinstance(target, TensorRtTarget):
        yield from target.notices(graph)
        return
    if refused := [node.label for node in after.placement.unparsed] if after.placement else []:
        yield f"TensorRT {target.version} is not expected to parse {sample(refused)}, not even for the GPU."
    yield from target.notices
    yield from target.parser.notices(graph)


def of_ranges(observed: Collection[str], rewrites: Sequence[Rewrite], registry: Registry) -> Iterator[str]:
    """`observed` names the nodes with an operand whose range real inputs showed."""
    candidates = [item for item in rewrites if item.node in observed and item.operators]
    types = {operator.name: operator.op_types for operator in registry.all}
    # A Div that went as part of a norm rests on no range.
    if names := [item.node for item in candidates if item.op in types[item.operators[0]]]:
        yield (
            f"The rewrite of {sample(names)} holds on the range that --load-inputs showed, widened {bounds.MARGIN:g} "
            "times. Outside it the result may be wrong."
        )
