"""The DLA targets: a chip and a TensorRT version, which together select the limits."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from operators.ir import Decline, Graph, Node
from operators.ir.kinds import CUTS
from rewriter.targets.chips import CHIPS
from rewriter.targets.dla_rules import RULES, judge
from rewriter.targets.tensorrt import TensorRtTarget
from rewriter.targets.verdict import Verdict
from rewriter.targets.version import Version

_LOWEST_OPSET, _HIGHEST_OPSET = 13, 17
_TAKEN = {tier: Verdict("taken", tier=tier) for tier in ("A", "B", "C")}
_QUANTISED = Verdict(
    "refused", "DLA does not take Q/DQ nodes", "--int8 removes them and writes their scales to a calibration cache"
)
_PRODUCT = Verdict("refused", "its second operand is computed at run time")
_PRODUCT_WITH_WEIGHTS = Verdict("refused", "DLA runs it only as a Conv, between shuffles on the GPU")
_BESIDE_SLICE = Verdict("refused", "before TensorRT 10, DLA takes no Reshape directly beside a Slice, Split or Concat")


class DlaTarget:
    """Says which nodes are expected to run on DLA. The others must still pass `parser`, to run on the GPU."""

    def __init__(self, name: str, version: Version, file_opset: int = _LOWEST_OPSET) -> None:
        self.name = name
        self.version = version
        self.file_opset = file_opset
        self.parser = TensorRtTarget(version)
        self.keeps_functions = False  # a call would hide its layers from placement
        self.chip = CHIPS[name]
        self.limits = self.chip.limits_under(version)
        # Every pass asks again. A refusal is not remembered, since a shape may yet become known.
        self._taken: WeakKeyDictionary[Node, Verdict] = WeakKeyDictionary()

    @property
    def pins_by_name(self) -> bool:
        """Whether this version's trtexec has --layerDeviceTypes."""
        return self.version >= Version(8, 6, 0)

    @property
    def notices(self) -> list[str]:
        """Where the rules are assumed, not known."""
        if (last := self.chip.last_version) and self.version.major > last.major:
            return [f"{self.chip.title} stops at TensorRT {last}; its limits are assumed for {self.version}."]
        if self.version >= Version(10, 4, 0):
            release = "11.4.1" if self.version == Version(11, 4, 0) else self.version  # 11.4.0 has no Jetson build
            return [f"DLA's limits under TensorRT {release} are not known to us, so the rules of 10.3 were used."]
        return []

    def for_file(self, opset: int) -> DlaTarget:
        """This target, to judge a file as it is: preparing it raised an older opset, which TensorRT would still see."""
        return DlaTarget(self.name, self.version, opset)

    def opset_for(self, model_opset: int) -> int:
        return min(max(model_opset, _LOWEST_OPSET), _HIGHEST_OPSET)

    def verdict(self, node: Node) -> Verdict:
        """Whether DLA takes the node, whatever its neighbours are."""
        if node.is_op("QuantizeLinear", "DequantizeLinear"):
            return _QUANTISED
        if node.is_op("Gemm", "MatMul"):
            return _PRODUCT_WITH_WEIGHTS if node.inputs[1].is_constant else _PRODUCT
        if node.domain or node.op not in RULES:
            return Verdict("refused", "DLA has no such layer")
        if node.op == "Softmax" and min(node.opset, self.file_opset) < _LOWEST_OPSET:
            return Verdict("refused", f"before opset {_LOWEST_OPSET} it flattens its input to rank 2")
        if node not in self._taken:
            try:
                self._taken[node] = _TAKEN[judge(node, self.limits)]
            except Decline as refusal:
                return Verdict("refused", str(refusal), kind=type(refusal))
        return self._taken[node]

    def verdicts(self, graph: Graph) -> dict[Node, Verdict]:
        """Every node's verdict, with the rules about neighbours, and the parser's where not even the GPU takes it."""
        found = {node: self.verdict(node) for node in graph.nodes}
        if not self.limits.reshape_beside_slice:
            found |= {node: _BESIDE_SLICE for node in _reshapes_beside_slices(graph) if found[node].taken}
        for node, verdict in found.items():
            if not verdict.taken and verdict is not _QUANTISED and not (parsed := self.parser.verdict(node)).taken:
                found[node] = parsed
        return found


def _reshapes_beside_slices(graph: Graph) -> list[Node]:
    cuts = [node for node in graph.nodes if node.is_op(*CUTS)]
    read = {tensor for node in cuts for tensor in node.inputs}
    written = {tensor for node in cuts for tensor in node.outputs}
    reshapes = (node for node in graph.nodes if node.is_op("Reshape"))
    return [node for node in reshapes if node.inputs[0] in written or node.outputs[0] in read]
