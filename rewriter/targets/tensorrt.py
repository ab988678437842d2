"""The `tensorrt` target: checks nodes against one release of TensorRT's ONNX parser."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from onnx import TensorProto

from operators.ir import Decline, Graph, Node, Tensor, schemas
from operators.ir.bounds import INDEX_TYPES
from operators.ir.decline import SKIPPED
from operators.ir.graph import FLOATS, substitute
from operators.ir.kinds import MOVES
from operators.ir.shape_tensors import LARGEST_SHAPE_TENSOR, is_large, shape_tensors
from rewriter.frontend.opsets import convert
from rewriter.targets import tensorrt_table as table
from rewriter.targets.tensorrt_rules import RULES
from rewriter.targets.tensorrt_rules.misread import GRID_SAMPLE_NAMES_SINCE
from rewriter.targets.unknown_operators import unknown_operator
from rewriter.targets.verdict import TAKEN, Verdict
from rewriter.targets.version import Version

_CARRY_QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "Cast", "Constant", "Shape", *MOVES)
_NO_SHAPE_TYPES = (*FLOATS, TensorProto.BOOL)
_USE_UNOPTIMISED_MODEL = "start from the model as it was before ONNX Runtime's optimiser or quantizer saved it"
_DIFFERENTIABLE = "take that step out of what is differentiated, or write it with other operators"
_INNER_UINT8 = Verdict("refused", "UINT8 is only for the model's inputs and outputs", "keep the tensor in floats")
_CALL = Verdict("refused", f"TensorRT has a model's own functions only from {table.FUNCTIONS_SINCE}", "inline them")


class Uses(NamedTuple):
    """How a graph uses its tensors, for the rules that depend on a node's consumers."""

    read: set[Tensor]  # read by a node
    needed: set[Tensor]  # read by a node, or a graph output
    shapes: set[Tensor]  # shape tensors, whose values decide a shape
    inputs: Collection[Tensor]  # of the model
    outputs: Collection[Tensor]

    @classmethod
    def of(cls, graph: Graph, outer: "Uses | None" = None) -> "Uses":
        """Returns the uses in `graph`. If it is part of a larger graph, `outer` says how that one uses its outputs."""
        read = {tensor for node in graph.nodes for tensor in node.reads}
        read.update(outer.read.intersection(graph.outputs) if outer else ())
        shapes = shape_tensors(graph.nodes, outer.shapes.intersection(graph.outputs) if outer else ())
        ends = (outer.inputs, outer.outputs) if outer else (set(graph.inputs), set(graph.outputs))
        return cls(read, read.union(graph.outputs), shapes, *ends)


@dataclass(frozen=True)
class TensorRtTarget:
    version: Version
    exporter: str = ""  # the model's producer name, used to tell unconverted TensorFlow operators from plugins
    board: str = ""  # "Orin" or "Xavier", where the options tell
    beside_dla: bool = False  # it parses the layers that a DLA target leaves on the GPU
    name: ClassVar[str] = "tensorrt"

    @property
    def keeps_functions(self) -> bool:
        return self.version >= table.FUNCTIONS_SINCE

    @cached_property
    def opsets(self) -> range:
        return table.OPSETS[max(since for since in table.OPSETS if since <= self.version)]

    def opset_for(self, model_opset: int) -> int:
        """Returns the model's opset if this release supports it, or else the nearest one that it does."""
        return min(max(model_opset, self.opsets[0]), self.opsets[-1])

    def readable_opset(self, graph: Graph, opset: int) -> int:
        """Returns `opset`, adjusted if a GridSample would be misread or a LayerNormalization invalid at it."""
        nodes = [node for node in _every_node(graph) if node.op in ("GridSample", "LayerNormalization")]
        if self.version < GRID_SAMPLE_NAMES_SINCE and any(map(_has_renamed_grid_mode, nodes)):
            opset = min(opset, 19)
        # ONNX Runtime's optimiser writes LayerNormalization into opsets from before the standard had it.
        is_early = any(node.is_op("LayerNormalization") and self.verdict(node).taken for node in nodes)
        return max(opset, 17) if is_early else opset

    def verdict(self, node: Node) -> Verdict:
        """Returns whether the parser accepts the node and its subgraphs, and computes what ONNX specifies."""
        return next(self._refusals(node), TAKEN)

    def verdicts(self, graph: Graph) -> dict[Node, Verdict]:
        """Returns each node's verdict, including the rules that depend on its consumers."""
        uses = Uses.of(graph)
        return {node: self.verdict_within(node, uses) for node in graph.nodes}

    def verdict_within(self, node: Node, uses: Uses) -> Verdict:
        if not (verdict := self.verdict(node)).taken:
            return verdict
        if any(tensor.dtype == TensorProto.UINT8 and tensor in uses.read for tensor in node.writes):
            return _INNER_UINT8
        return next(self._shape_tensor_refusals(node, uses), TAKEN)

    def _shape_tensor_refusals(self, node: Node, uses: Uses) -> Iterator[Verdict]:
        """Yields refusals about shape tensors. These come from TensorRT's builder, after the model has parsed."""
        decides = not uses.shapes.isdisjoint(node.outputs)
        if decides and node.is_op("OneHot", "If"):
            yield Verdict("refused", f"its result decides a shape, which {node.op} may not")
        if node.is_op("Shape", "Size"):
            return
        is_old = self.version < table.ANY_SHAPE_TENSOR_SINCE
        for x in (x for x in (*node.inputs, *node.outputs) if x in uses.shapes and x.dtype in _NO_SHAPE_TYPES):
            # From TensorRT 10, what has an open shape may be computed on the device, and so be of any type.
            is_on_the_host = x.is_static and (not decides or all(y.is_static for y in node.writes))
            if (x in uses.inputs and (is_old or is_on_the_host)) or (x in uses.outputs and is_old):
                reason = f"{x.name!r} decides a shape, so as an input or output it must be an integer"
                yield Verdict("refused", reason, "give its value with --set-input, or export it as an integer")
        if is_old and decides and any(is_large(x) and not x.is_constant for x in node.inputs):
            reason = f"it computes a shape from more than {LARGEST_SHAPE_TENSOR} values"
            yield Verdict("refused", reason, f"use TensorRT {table.ANY_SHAPE_TENSOR_SINCE}, or cut the model here")

    def notices(self, graph: Graph) -> list[str]:
        """Returns warnings that no rewrite can avoid: a narrowed type, an unknown opset, an input that sets a shape."""
        nodes = list(_every_node(graph))
        found = []
        if (opset := max((node.opset for node in nodes if not node.domain), default=0)) > self.opsets[-1]:
            found.append(f"A node needs opset {opset}, and TensorRT {self.version} documents only {self.opsets[-1]}.")
        if any(tensor.dtype == TensorProto.DOUBLE for node in nodes for tensor in (*node.reads, *node.writes)):
            found.append("TensorRT computes DOUBLE tensors as FLOAT.")
        if self.version < table.INT64_SINCE:
            # Exporters write "to the end" in a Slice as the largest INT64, which survives clamping.
            wide = [node for node in nodes if node.op != "Slice" and any(map(_exceeds_32_bits, node.reads))]
            if wide:
                found.append(f"TensorRT {self.version} clamps INT64 to 32 bits, and {wide[0].label} reads more.")
        small = [x for x in graph.inputs if x.dtype in INDEX_TYPES and x.is_static and not is_large(x)]
        if small and (sizing := shape_tensors(graph.nodes).intersection(small)):
            found.append(
                f"The values of input {min(x.name for x in sizing)!r} decide a shape, so the build needs their range: "
                "add --minShapes, --optShapes and --maxShapes to the command, or fix them with --set-input."
            )
        return found

    def _refusals(self, node: Node) -> Iterator[Verdict]:
        if not node.members:  # a function call is checked through its body
            yield from self._node_refusals(node)
        elif not self.keeps_functions:
            yield _CALL
        bodies = [Graph(list(nodes), [], []) for nodes in (node.members, *(g.nodes for g in node.subgraphs)) if nodes]
        inside = [pair for body in bodies for pair in self.verdicts(body).items()]
        for inner, verdict in sorted(inside, key=lambda pair: pair[1].status != "refused"):
            if not verdict.taken:
                yield Verdict(verdict.status, f"{inner.op} inside it: {verdict.reason}", verdict.remedy)

    def _node_refusals(self, node: Node) -> Iterator[Verdict]:
        yield from self._operator_refusals(node)
        for tensor in (*node.inputs, *node.outputs):
            if reason := self._type_refusal(node, tensor):
                yield Verdict("refused", reason, "export the model with plain float, int32, int64 and bool tensors")
            if len(tensor.shape or ()) > table.HIGHEST_RANK:
                reason = f"rank {tensor.rank} is above {table.HIGHEST_RANK}"
                yield Verdict("refused", reason, "merge neighbouring axes before exporting")
        positions = schemas.input_names(node.op, node.opset)
        for name, until in table.CONSTANT_OPERANDS.get(node.op, {}).items():
            operand = node.optional(positions[name]) if name in positions else None
            if self.version < until and operand and not operand.is_constant:
                yield Verdict(
                    "refused", f"`{name}` must be a constant", "export it as one, or give --input-shape or --set-input"
                )
        for rule in RULES.get(node.op, ()):
            with suppress(Decline):
                if rule.since <= self.version < rule.until and (found := rule.check(node)):
                    yield Verdict("refused", str(found), rule.remedy)
        yield from self._opset_refusals(node)

    def _opset_refusals(self, node: Node) -> Iterator[Verdict]:
        """Yields a refusal if the release's newest opset cannot express the node.

        The parser does not check opsets: it reads a node by the newest definition that it knows.
        """
        newest = self.opsets[-1]
        if node.opset > newest and not node.subgraphs and not node.is_op(*_CARRY_QUANTIZED):
            # Type support is checked against the table, not the opset, so treat BFLOAT16 as FLOAT here.
            plain = {
                x: replace(x, dtype=TensorProto.FLOAT)
                for x in (*node.reads, *node.writes)
                if x.dtype == TensorProto.BFLOAT16
            }
            try:
                convert(substitute(node, plain), newest)
            except Decline as reason:
                yield Verdict(
                    "refused", f"this release stops at opset {newest}, and {reason}", f"export at opset {newest}"
                )

    def _operator_refusals(self, node: Node) -> Iterator[Verdict]:
        since = table.OPERATORS_SINCE.get(node.op, table.NEVER)
        remedy = table.REMEDIES.get(node.op, "")
        if node.domain in table.RUNTIME_DOMAINS or node.is_op(*table.RUNTIME_OPERATORS):
            yield Verdict("refused", "it is ONNX Runtime's own operator", remedy or _USE_UNOPTIMISED_MODEL)
        elif node.op == "Gradient" and node.schema:
            why = f", and it cannot be expanded: {node.hold.reason}" if node.hold else ""
            remedy = _DIFFERENTIABLE if node.hold and node.hold.reason != SKIPPED else ""
            yield Verdict("refused", f"no TensorRT release has Gradient{why}", remedy)
        elif node.domain and since <= self.version:
            reason = f"the parser ignores its domain and would run the standard {node.op}"
            yield Verdict("unknown", reason, "give the plugin's operator a name of its own")
        elif since == table.NEVER and not remedy and (node.domain not in table.STANDARD_DOMAINS or not node.schema):
            yield unknown_operator(node, self.exporter)
        elif since == table.NEVER:
            yield Verdict("refused", f"no TensorRT release has {node.op}", remedy or "write a plugin for it")
        elif since > self.version:
            yield Verdict("refused", f"TensorRT has {node.op} only from {since}", f"use TensorRT {since} or later")

    def lack_of_the_board(self, tensor: Tensor) -> str | None:
        """Returns why the board cannot hold a tensor of this type, or None if it can, or is not known."""
        kind = table.NOT_ON_THE_BOARDS.get(tensor.dtype)
        return f"{self.board} has no {kind}" if self.board and kind else None

    def _type_refusal(self, node: Node, tensor: Tensor) -> str | None:
        if lack := self.lack_of_the_board(tensor):
            return lack
        if not tensor.dtype:
            kind = tensor.info.type.WhichOneof("value") if tensor.info else None
            is_container = kind in ("sequence_type", "optional_type", "map_type")
            return f"TensorRT has no {kind.removesuffix('_type')} values" if kind and is_container else None
        name = TensorProto.DataType.Name(tensor.dtype)
        if (since := table.TYPES_SINCE.get(tensor.dtype, table.NEVER)) > self.version:
            return f"TensorRT has no {name}" + (f" before {since}" if since < table.NEVER else "")
        if tensor.dtype == TensorProto.UINT8 and not node.is_op("Shape", "Identity"):
            others = {node.inputs[0].dtype, node.outputs[0].dtype} - {tensor.dtype} if node.is_op("Cast") else set()
            return None if others.intersection(FLOATS) else "UINT8 can only be cast to or from FLOAT and FLOAT16"
        if tensor.dtype in table.QUANTIZED_TYPES and not node.is_op(*_CARRY_QUANTIZED):
            return f"{name} exists only between QuantizeLinear and DequantizeLinear"
        return None


def _every_node(graph: Graph) -> Iterator[Node]:
    for node in graph.walk():
        yield from _every_node(Graph(list(node.members), [], [])) if node.members else [node]


def _has_renamed_grid_mode(node: Node) -> bool:
    """Returns whether the node is a 2D GridSample whose mode would have its new name at opset 20."""
    is_planar = node.op == "GridSample" and len(node.inputs[0].shape or range(4)) == 4
    return is_planar and node.get("mode") != "nearest" and ("mode" in node.attrs or node.opset < 20)


def _exceeds_32_bits(tensor: Tensor) -> bool:
    if tensor.dtype != TensorProto.INT64 or not tensor.is_constant:
        return False
    return bool(np.any(tensor.array != tensor.array.astype(np.int32)))
