"""Lists what an INT8 program could spend more time on, each with the loss that it would remove.

The loss is a prediction of the squared error, from each channel's distribution and gain. Nothing is run here.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from operators.ir import Node, Tensor
from operators.ir.graph import FLOATS
from operators.ir.kinds import CONVS, REARRANGES
from rewriter.lower.decisions import Upgrades
from rewriter.lower.int8 import STEPS, clipping, copies, explicit, precision
from rewriter.lower.int8.channels import Borders, Bundle
from rewriter.lower.int8.derive import rectified
from rewriter.lower.int8.equalise import LEFT_BY_TUNING, weight_loss
from rewriter.lower.int8.sensitivity import has_fixed_weights
from rewriter.lower.quantise import labels_of
from rewriter.search.calibration import Quantised
from rewriter.targets.passes import passes, silus
from rewriter.targets.timing import mixed_ms

MOST_COPIES = 4
_SELECTS = (*REARRANGES, "MaxPool", "Concat")  # they round nothing anew, as their tensors share a scale


class Offer(NamedTuple):
    upgrades: Upgrades
    tensors: Collection[Tensor]  # whose loss it lowers
    gain: float
    cost: float  # in the unit of a candidate's time


class Ledger:
    """The loss of each tensor and layer of an INT8 program, and the offers to lower it."""

    def __init__(self, quantised: Quantised) -> None:
        self.quantised, self.program = quantised, quantised.program
        self.graph, self.dla = self.program.graph, self.program.prepared.dla
        self.labels, self.in_fp16 = labels_of(self.graph), self.program.in_fp16 or set()
        self.producers, self.consumers = self.graph.producers(), self.graph.consumers()
        self.sources = {twin: x for x, twin in quantised.twins.items() if x in quantised.even.analysis.seen}
        self.followers = rectified(self.graph)
        stored = self.program.stored_scales
        self.losses = {
            x: self._loss(x, stored[x.name] * STEPS) for x in self.sources if x.name in stored and self._is_rounded(x)
        }

    @cached_property
    def weight_losses(self) -> dict[Node, float]:
        even, twins = self.quantised.even, self.quantised.twins
        share = LEFT_BY_TUNING if self.quantised.calibrator.problem.may_tune else 1
        convs = {
            twins[node.outputs[0]]: node for node in even.graph.nodes if node.is_op(*CONVS) and has_fixed_weights(node)
        }
        return {
            # A product's weights are taken to lose as much as its result does.
            node: share
            * (
                weight_loss(convs[y], even.analysis)
                if y in convs
                else self.losses.get(y, 0) or self.losses.get(node.inputs[0], 0)
            )
            for node in self.graph.nodes
            if node in self.program.int8_layers and (y := node.outputs[0])
        }

    @property
    def total(self) -> float:
        return sum(self.losses.values()) + sum(self.weight_losses.values())

    def by_label(self) -> dict[str, float]:
        found = defaultdict[str, float](float)
        for x, loss in (*self.losses.items(), *((node.outputs[0], loss) for node, loss in self.weight_losses.items())):
            found[self.labels[x]] += loss
        return found

    def offers(self) -> Iterator[Offer]:
        yield from self._of_fp16()
        calibrator = self.quantised.calibrator
        if self.dla and calibrator.may_rescale:
            yield from self._of_scales()
            if calibrator.problem.may_tune:  # the offsets between copies change the float function a little
                yield from self._of_copies()

    def _is_rounded(self, x: Tensor) -> bool:
        """A tensor before a Relu counts through the Relu's result, and what is only selected is rounded already."""
        if x in self.followers and self.followers[x] not in self.in_fp16:
            return False
        node = self.producers.get(x)
        return not (node and node.is_op(*_SELECTS) and self.in_fp16.isdisjoint(node.reads)) or not self.dla

    def _loss(self, x: Tensor, amax: float, more_steps: float = 1) -> float:
        _, seen, gains = self.quantised.even.analysis
        source = self.sources[x]
        return clipping.loss_at(seen[source], gains[source], amax, self.quantised.steps.get(source, STEPS) * more_steps)

    def _of_fp16(self) -> Iterator[Offer]:
        scaled = defaultdict[str, list[Tensor]](list)
        for x, label in self.labels.items():
            if x not in self.in_fp16 and x.dtype in FLOATS:
                scaled[label].append(x)
        gates = {node for pair in silus(self.graph).items() for node in pair}
        rectifiers = {y for x, y in self.followers.items() if x not in self.in_fp16}
        for label in (label for label, own in scaled.items() if own[0] not in rectifiers):
            # A layer that only selects, rectifies or gates would round the same values instead.
            labels, tensors = {label}, list(scaled[label])
            for x in tensors:
                for node in self.consumers.get(x, ()):
                    follows = node.is_op(*_SELECTS) or node in gates or x in self.followers
                    if follows and (later := self.labels[node.outputs[0]]) not in labels:
                        labels.add(later)
                        tensors += scaled.get(later, ())
            layers = self._layers_at(tensors)
            gain = sum(self.losses.get(x, 0) for x in tensors) + sum(self.weight_losses.get(node, 0) for node in layers)
            freed = {
                x: None
                for node in layers
                if self.program.is_int8(node)
                for x in self._tied_by(node)
                if x not in tensors
            }
            gain += sum(self._excess(x) for x in freed)
            if self.dla:
                cost = self._ms(layers, self.in_fp16.union(tensors)) - self._ms(layers, self.in_fp16)
            else:
                cost = sum(explicit.macs(node) for node in layers if node in self.program.int8_layers)
            yield Offer(Upgrades(fp16=frozenset(labels)), tensors, gain, cost)

    def _tied_by(self, node: Node) -> Sequence[Tensor]:
        return precision.tied_by(node, self.program.whole_placement, {})

    def _excess(self, x: Tensor) -> float:
        """Returns the loss that a tensor has only because it shares its scale."""
        if x not in self.losses or not (span := (self.quantised.ranges.measured or {}).get(x)):
            return 0
        return max(self.losses[x] - self._loss(x, max(-span[0], span[1])), 0)

    def _of_copies(self) -> Iterator[Offer]:
        assert self.dla and self.program.placement
        fixed = {self.quantised.twins.get(x) for x in self.quantised.calibrator.equaliser.fixed} - {None}
        finer = copies.finer_by(self.graph, dict.fromkeys(self.losses, 2))
        for span in copies.spans(self.graph, {x for x in self.labels if x in fixed or x not in self.sources}):
            count, lossy = 2 * self.program.copies.get(span[0], 1), [x for x in span if x in self.losses]
            if count > MOST_COPIES or not lossy:
                continue
            layers = self._layers_at(span)
            wider, twins = copies.with_copies(layers, dict.fromkeys(span, 2))
            if all(
                self.dla.verdict(node).taken and self.program.placement.device.get(old) == "dla"
                for old, node in zip(layers, wider, strict=True)
                if node is not old
            ):
                after = (self._loss(x, self.program.stored_scales[x.name] * STEPS, finer[x]) for x in lossy)
                in_fp16 = self.in_fp16.union(twins[x] for x in span if x in self.in_fp16)
                cost = self._ms(layers, in_fp16, wider) - self._ms(layers, self.in_fp16)
                upgrade = Upgrades(copies=frozenset({(self.labels[span[0]], count)}))
                yield Offer(upgrade, lossy, sum(self.losses[x] for x in lossy) - sum(after), cost)

    def _of_scales(self) -> Iterator[Offer]:
        quantised, calibrator = self.quantised, self.quantised.calibrator
        rounded, done = calibrator.rounded(quantised.upgrades), quantised.upgrades.rescaled
        gates = set(silus(calibrator.draft.graph).values())
        for bundle in calibrator.equaliser.bundles(Borders(rounded, calibrator.in_fp16(quantised.upgrades))):
            borders = [*bundle.entries, *(x for x, _ in bundle.exits)]
            labels, tensors = frozenset(calibrator.labels[x] for x in borders), self._twins_of(bundle)
            lossy = [x for x in tensors.values() if x in self.losses]
            if labels <= done or not lossy:
                continue
            after = calibrator.equaliser.factors(bundle, rounded).loss
            # The Sigmoid's result is then stored, in a pass of its own.
            stored = (node.outputs[0] for _, node in bundle.exits if node in gates)
            after += (
                sum(calibrator.analysis.gains[y].sum() for y in stored if y in calibrator.analysis.gains) / STEPS**2 / 6
            )
            after /= self.program.copies.get(lossy[0], 1) ** 1.5
            cost = sum(self._scale_ms(tensors[x], node not in gates) for x, node in bundle.exits)
            cost += sum(self._scale_ms(tensors[x], True) for x in bundle.entries) / 2  # it often joins a pass
            yield Offer(Upgrades(rescaled=labels), lossy, sum(self.losses[x] for x in lossy) - after, cost)

    def _twins_of(self, bundle: Bundle) -> dict[Tensor, Tensor]:
        return {x: self.quantised.twins[self.quantised.even.renamed.get(x, x)] for x in bundle.strands}

    def _scale_ms(self, x: Tensor, in_fp16: bool) -> float:
        assert self.dla
        return mixed_ms([Node("BatchNormalization", [x], [x])], self.dla.speed, [x] if in_fp16 else [], ())

    @cached_property
    def _passes(self) -> dict[Node, list[Node]]:
        return {node: each.layers for each in passes(self.graph.nodes, self.graph.outputs) for node in each.layers}

    @cached_property
    def _order(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.graph.nodes)}

    def _layers_at(self, tensors: Iterable[Tensor]) -> list[Node]:
        """Returns the layers that touch the tensors, and those that could share a pass with them."""
        near = {node for x in tensors for node in (self.producers.get(x), *self.consumers.get(x, ())) if node}
        return sorted({layer for node in near for layer in self._passes.get(node, [node])}, key=self._order.__getitem__)

    def _ms(self, layers: Sequence[Node], in_fp16: Collection[Tensor], changed: Sequence[Node] | None = None) -> float:
        """Returns the time of the layers that are on DLA, or of their `changed` versions."""
        assert self.dla and self.program.placement
        pairs = [
            (old, new)
            for old, new in zip(layers, changed or layers, strict=True)
            if self.program.placement.device.get(old) == "dla"
        ]
        inside, outside = set(layers), set(self.graph.inputs)
        for old, new in pairs:
            outside.update(
                y
                for x, y in zip(old.outputs, new.outputs, strict=True)
                if not inside.issuperset(self.consumers.get(x, ()))
            )
        return mixed_ms([new for _, new in pairs], self.dla.speed, in_fp16, outside)
