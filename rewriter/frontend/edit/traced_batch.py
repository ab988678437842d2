"""Finds the batch size that an exporter traced into a model's constants, although it declared the batch open."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TypeAlias

from operators.ir import Decline, Node
from operators.ir.inference import infer
from operators.ir.kinds import RECURRENT
from operators.ir.simplify import InvalidNodeError
from operators.registry import Registry
from rewriter.frontend import probe
from rewriter.frontend.feeds import InputShapes
from rewriter.frontend.file import ModelFile
from rewriter.frontend.unfolded import unfolded

_Declared: TypeAlias = tuple[int | str, ...]
_Axis: TypeAlias = tuple[str, int]  # an input's name, and one of its axes

_LARGEST_BATCH = 4096
_MOST_TRIALS = 12  # each infers the shapes of the model, up to the first node that does not fit
_LONGEST_SHAPE = 8


@dataclass(frozen=True)
class TracedBatch:
    size: int
    wanted: int | None  # the size that --input-shape gives it
    axes: frozenset[_Axis]
    names: frozenset[str]  # what the model calls those axes
    declared: Mapping[str, _Declared]  # the shapes of the inputs that have one of them

    def shapes(self, size: int) -> dict[str, _Declared]:
        """Returns the shapes of those inputs at this batch size. Their other open dimensions stay open."""
        return {
            name: tuple(size if (name, axis) in self.axes else dim for axis, dim in enumerate(shape))
            for name, shape in self.declared.items()
        }

    def static_shapes(self, size: int) -> dict[str, tuple[int, ...]]:
        """Returns the same, for the inputs in which nothing else is open."""
        shapes = self.shapes(size)
        sizes = {name: tuple(dim for dim in shape if isinstance(dim, int)) for name, shape in shapes.items()}
        return {name: shape for name, shape in sizes.items() if shape == shapes[name]}


def traced_batch(file: ModelFile, input_shapes: InputShapes, registry: Registry) -> TracedBatch | None:
    """Returns the one batch size that the model takes, if its batch is open and it does not take the wanted one.

    The wanted one is that of `input_shapes`, or else 1.
    """
    tensors = (value for value in probe.free_inputs(file.proto) if value.type.HasField("tensor_type"))
    declared = {value.name: probe.declared_shape(value.type) or () for value in tensors}
    given = {  # a wrong rank or an invalid size is left to `prepare`
        (name, axis): int(size)
        for name, shape in input_shapes.items()
        if len(shape) == len(declared.get(name, ())) and all(isinstance(n, Integral) and n > 0 for n in shape)
        for axis, size in enumerate(shape)
    }
    groups = _possible_batches(declared)
    asked = next((given[axis] for axes in groups.values() for axis in axes if axis in given), None)
    wanted = 1 if asked is None else asked
    groups = {key: axes for key, axes in groups.items() if all(given.get(axis, wanted) == wanted for axis in axes)}
    if not groups or wanted > _LARGEST_BATCH:
        return None
    batch = [axis for axes in groups.values() for axis in axes]

    def misfit(size: int, larger: Sequence[_Axis] = ()) -> Node | None:
        return _first_misfit(file, given | dict.fromkeys(batch, size) | dict.fromkeys(larger, size + 1), registry)

    if (node := misfit(wanted)) is None:
        return None
    size = next((each for each in _candidates(node, wanted)[:_MOST_TRIALS] if not misfit(each)), None)
    # A length that must only be large enough, or a multiple of something, is no traced size.
    if not (size and misfit(size + 1) and misfit(2 * size)):
        return None
    # Nor is another input's first axis the batch if it may be of any length.
    groups = {key: axes for key, axes in groups.items() if len(groups) == 1 or misfit(size, larger=axes)}
    held = frozenset(axis for axes in groups.values() for axis in axes)
    names = frozenset(key for key in groups if isinstance(key, str))
    asked = asked if held.intersection(given) else None
    return TracedBatch(size, asked, held, names, {name: declared[name] for name, _ in sorted(held)}) if held else None


def with_batch(file: ModelFile, batch: TracedBatch) -> ModelFile:
    """Returns the model with its open batch declared as the traced size."""
    variant = probe.copy_of(file)
    graph = variant.proto.graph
    for value in (*graph.input, *graph.value_info, *graph.output):
        for axis, dim in enumerate(probe.tensor_type(value.type).shape.dim):
            if dim.dim_param in batch.names or (value.name, axis) in batch.axes:
                dim.dim_value = batch.size
    return variant


def _possible_batches(declared: Mapping[str, _Declared]) -> dict[str | _Axis, list[_Axis]]:
    """Returns the open dimensions that may be the batch, each with the input axes that have it.

    They are those on a first axis or, if there are none, those with "batch" in their name, as in (steps, batch, ...).
    """
    # A name that an input uses for its first axis and for another only means "any".
    unnamed = {"", *(shape[0] for shape in declared.values() if shape and shape[0] in shape[1:])}
    groups: dict[str | _Axis, list[_Axis]] = {}
    for name, shape in declared.items():
        for axis, dim in enumerate(shape):
            if isinstance(dim, str):
                groups.setdefault((name, axis) if dim in unnamed else dim, []).append((name, axis))
    leading = {key: axes for key, axes in groups.items() if any(axis == 0 for _, axis in axes)}
    return leading or {key: axes for key, axes in groups.items() if isinstance(key, str) and "batch" in key.lower()}


def _first_misfit(file: ModelFile, sizes: Mapping[_Axis, int], registry: Registry) -> Node | None:
    """Returns the first node that does not take its operands with these sizes for open dimensions, or None."""
    graph, infer_next = unfolded(file, registry, {}, static=False)
    for x in graph.inputs:
        dims = (dim if isinstance(dim, int) else sizes.get((x.name, k), dim) for k, dim in enumerate(x.shape or ()))
        x.shape = x.shape and tuple(dims)
    for node in graph.nodes:
        try:
            infer_next(node)
        except InvalidNodeError:
            return node
        if node.is_op("Split", "Expand", *RECURRENT) and not _constants_fit(node):
            return node
    return None


def _constants_fit(node: Node) -> bool:
    """Returns whether a node's states or lengths fit its input. Inference as a whole is lenient about these."""
    if node.is_op(*RECURRENT):
        axis = 1 - node.get("layout", 0)
        operands = ((node.optional(index), at) for index, at in ((0, axis), (4, 0), (5, axis), (6, axis)))
        batches = {x.shape[at] for x, at in operands if x and x.shape and at < len(x.shape)}
        return sum(isinstance(size, int) for size in batches) < 2
    try:
        infer(replace(node, outputs=[replace(y) for y in node.outputs]))
    except (Decline, ValueError):
        return False
    return True


def _candidates(node: Node, wanted: int) -> list[int]:
    """Returns the batch sizes that the node's operands suggest, the likeliest first."""
    shapes = [[dim for dim in x.shape or () if isinstance(dim, int)] for x in node.reads]
    small = (x for x in node.reads if x.is_constant and x.size <= _LONGEST_SHAPE and x.numpy_dtype.kind == "i")
    shapes += [[size for size in x.array.ravel().tolist() if size > 0] for x in small]
    sizes = sorted({size for shape in shapes for size in shape if size})
    totals = [math.prod(shape) for shape in shapes if all(shape)]
    pairs = (*itertools.permutations(totals, 2), *itertools.permutations(sizes, 2))
    ratios = [wanted * a // b for a, b in pairs if wanted * a % b == 0]
    found = dict.fromkeys((*_stated(node), 1, *ratios, *sizes))
    return [size for size in found if size != wanted and 0 < size <= _LARGEST_BATCH]


def _stated(node: Node) -> list[int]:
    """Returns the sizes where the node expects its batch. They go before 1, which may fit by broadcasting."""
    if node.is_op("Split") and all(x.is_constant for x in node.reads[1:]):
        return [sum(node.get("split") or [len(node.outputs)])]
    if node.is_op("Expand") and node.inputs[0].is_static and node.inputs[1].is_constant:
        pairs = zip(reversed(node.inputs[0].dims), reversed(node.inputs[1].array.tolist()), strict=False)
        return [size for pair in pairs if len({*pair, 1}) > 2 for size in pair]
    operands, axis = (node.inputs[5:7], 1 - node.get("layout", 0)) if node.is_op(*RECURRENT) else (node.inputs, 0)
    return [size for x in operands for size in (x.shape or ())[axis : axis + 1] if isinstance(size, int)]
