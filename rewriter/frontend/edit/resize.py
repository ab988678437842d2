"""Applies an --input-shape that differs from a static declared size, by updating the constants that hold the old size.

Shapes are inferred twice, node by node, at the old sizes and at the new. If a node's operand changes shape while its
constant stays the same, the exporter may have traced the old size into that constant. If it cannot be updated safely,
the error names the node.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np
import onnx
from onnx import numpy_helper

from operators.ir import Array, Decline, Node, Shape, Tensor, require
from operators.ir.bodies import subgraph_protos
from operators.ir.kinds import ELEMENTWISE, POOLS, RECURRENT, REPEATS
from operators.registry import Registry
from rewriter.errors import InputError
from rewriter.frontend import probe
from rewriter.frontend.edit.divisors import Divisors
from rewriter.frontend.feeds import InputShapes
from rewriter.frontend.file import ModelFile
from rewriter.frontend.names import UniqueNames
from rewriter.frontend.prepare import objection
from rewriter.frontend.protos import all_nodes
from rewriter.frontend.unfolded import inferred, unfolded

REMEDY = "keep the declared size, or export the model again at this one"
_BROADCASTS = (*ELEMENTWISE, "Div", "Pow", "Mean", "Where", "And", "Or", "Xor", "Equal", "Less", "Greater")
_INITIAL_STATES = (5, 6)  # the input indices of a recurrent layer's initial_h and initial_c


@dataclass(frozen=True)
class Resized:
    file: ModelFile
    old: dict[str, Shape]  # the previous shapes of the inputs that changed
    batch: tuple[int, int] | None  # the old and new batch size, if only the batch seems to have changed
    followed: tuple[str, ...]  # labels of the nodes whose constants were updated


def resized(file: ModelFile, input_shapes: InputShapes, registry: Registry, *, static: bool) -> Resized | None:
    """Returns the model at the new input sizes, or None if `input_shapes` only fills in dynamic dimensions."""
    if not (old := _overridden_shapes(file, input_shapes)):
        return None
    before = inferred(file, registry, {**input_shapes, **old}, static=static)
    variant = probe.copy_of(file)
    graph = variant.proto.graph
    _clear_declared_sizes(graph)
    for value in (value for value in graph.input if value.name in old):
        for dim in (dim for dim in value.type.tensor_type.shape.dim if dim.HasField("dim_value")):
            dim.Clear()
    after, infer = unfolded(variant, registry, input_shapes, static=static)
    updater = _ConstantUpdater(graph, _batch_change(old, input_shapes))
    updater.record_sizes(before.inputs, after.inputs)
    absorbing: list[Node] = []  # nodes whose input shapes changed but whose output shapes did not
    for was, node in zip(before.nodes, after.nodes, strict=True):
        try:
            updater.update(was, node)
            infer(node)
        except Decline as error:
            last = f", after {updater.updated[-1]!r} was made to follow" if updater.updated else ""
            raise InputError(
                f"{objection(node, f'does not take --input-shape{last}', str(error))}; {REMEDY}"
            ) from error
        updater.record_sizes(was.writes, node.writes)
        absorbs = any(map(_changes, was.inputs, node.inputs)) and not any(map(_changes, was.writes, node.writes))
        if absorbs and not node.is_op("Shape", "Size"):
            absorbing.append(node)
    if updater.batch and absorbing and _ignores_the_batch(before.outputs, after.outputs, updater.batch[0]):
        raise InputError(
            f"{objection(absorbing[0], 'does not take --input-shape', 'it keeps to the old batch size')}; {REMEDY}"
        )
    updater.drop_replaced()
    stated = (*probe.free_inputs(file.proto), *file.proto.graph.output)
    ends = (*probe.free_inputs(variant.proto), *graph.output)
    for was_stated, value, tensor in zip(stated, ends, (*after.inputs, *after.outputs), strict=True):
        dims = (each.type.tensor_type.shape.dim for each in (was_stated, value))
        for old_dim, dim, size in zip(*dims, tensor.shape or (), strict=False):
            if old_dim.HasField("dim_value") and isinstance(size, int):
                dim.dim_value = size
    return Resized(variant, old, updater.batch, tuple(dict.fromkeys(updater.updated)))


def _overridden_shapes(file: ModelFile, input_shapes: InputShapes) -> dict[str, Shape]:
    """Returns the declared shapes that `input_shapes` overrides. A wrong rank or invalid size is left to `prepare`."""
    found = {}
    for value in probe.free_inputs(file.proto):
        shape, declared = input_shapes.get(value.name, ()), probe.declared_shape(value.type) or ()
        is_valid = len(shape) == len(declared) and all(isinstance(n, Integral) and n > 0 for n in shape)
        if is_valid and not probe.fits(shape, declared):
            found[value.name] = tuple(d if isinstance(d, int) else n for d, n in zip(declared, shape, strict=True))
    return found


def _batch_change(old: Mapping[str, Shape], new: InputShapes) -> tuple[int, int] | None:
    """Returns the old and new batch size if each input changes one axis, all alike, and one of these is axis 0."""
    changes = [_changes(Tensor(name, shape=old[name]), Tensor(name, shape=tuple(map(int, new[name])))) for name in old]
    sizes = {pair for each in changes for pair in each.values()}
    is_batch = len(sizes) == 1 and all(len(each) == 1 for each in changes) and any(0 in each for each in changes)
    return sizes.pop() if is_batch else None


def _ignores_the_batch(old: Sequence[Tensor], new: Sequence[Tensor], batch: int) -> bool:
    """Returns whether every output keeps the old batch size, as when the exporter unrolled a loop over samples."""
    return all(
        was.is_static and was.shape == y.shape and was.dims[:1] == (batch,) for was, y in zip(old, new, strict=True)
    )


def _clear_declared_sizes(graph: onnx.GraphProto) -> None:
    inner = [each for node in all_nodes(graph.node) for each in subgraph_protos(node)]
    for each in (graph, *inner):
        for value in (*each.value_info, *each.output, *(each.input if each is not graph else ())):
            for dim in probe.tensor_type(value.type).shape.dim:
                dim.ClearField("dim_value")


def _changes(was: Tensor, x: Tensor) -> dict[int, tuple[int, int]]:
    """Returns the old and the new size of each axis that changed."""
    pairs = enumerate(zip(was.shape or (), x.shape or (), strict=False))
    return {k: (a, b) for k, (a, b) in pairs if isinstance(a, int) and isinstance(b, int) and a != b}


@dataclass
class _ConstantUpdater:
    """Updates the constants that hold an old size, both in the nodes and in their protos in `graph`."""

    graph: onnx.GraphProto
    batch: tuple[int, int] | None
    updated: list[str] = field(default_factory=list)
    replaced: set[str] = field(default_factory=set)
    new_sizes: dict[tuple[int, int], set[int]] = field(default_factory=dict)  # (axis, old size) -> new sizes seen
    divisors: Divisors = field(default_factory=Divisors)

    def __post_init__(self) -> None:
        named = (*self.graph.input, *self.graph.initializer)
        self.names = UniqueNames([*(x.name for x in named), *(y for n in all_nodes(self.graph.node) for y in n.output)])

    def record_sizes(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        for was, x in zip(old, new, strict=True):
            for axis, (before, after) in _changes(was, x).items():
                self.new_sizes.setdefault((axis, before), set()).add(after)

    def update(self, was: Node, node: Node) -> None:
        """Updates the node's constants. Raises Decline if one holds an old size and its new value is ambiguous."""
        if node.domain:
            return
        if any(map(_changes, was.inputs, node.inputs)):
            self._replace(node, list(self._constants(was, node)))
        elif node.op == "Expand" and _fixed_operands(was, node) == {0} and node.inputs[1].is_constant:
            self._replace(node, [(0, _for_the_new_shape(node.inputs[0].array, was.inputs[1], node.inputs[1]))])
        elif node.op in REPEATS and not was.outputs[0].is_constant:
            self._replace(node, list(self._repeats_for_the_batch(was, node)))
        self._replace(node, list(self.divisors.constants(was, node, _fixed_operands(was, node))))

    def _repeats_for_the_batch(self, was: Node, node: Node) -> Iterator[tuple[int, Array]]:
        """Yields the new operand of a Tile or Expand that makes one copy for each sample, as of learned queries."""
        x, y = was.inputs[0], was.outputs[0]
        if self.batch and self.batch[0] > 1 and 1 in _fixed_operands(was, node) and x.is_static and y.is_static:
            counts, is_single = node.inputs[1].array, x.rank < y.rank or x.dims[:1] == (1,)
            if is_single and len(counts) == y.rank > 1 and counts[0] == self.batch[0]:
                yield 1, np.array([self.batch[1], *counts[1:]], counts.dtype)

    def _replace(self, node: Node, constants: Sequence[tuple[int, Array]]) -> None:
        for index, values in constants:
            if not np.array_equal(values, node.inputs[index].array):
                assert node.source is not None
                self.replaced.add(node.inputs[index].name)
                node.source.input[index] = name = self.names.claim(f"{node.inputs[index].name}/resized")
                node.inputs[index] = Tensor.constant(name, values)
                self.graph.initializer.append(numpy_helper.from_array(values, name))
                self.updated.append(node.label)

    def drop_replaced(self) -> None:
        unused = self.replaced.difference(*map(probe.reads, self.graph.node), (y.name for y in self.graph.output))
        for values in (self.graph.initializer, self.graph.input):
            for index in reversed([index for index, value in enumerate(values) if value.name in unused]):
                del values[index]

    def _constants(self, was: Node, node: Node) -> Iterator[tuple[int, Array]]:
        pairs = list(zip(was.inputs, node.inputs, strict=True))
        fixed = _fixed_operands(was, node)
        changes = _changes(*pairs[0])
        if node.op == "Reshape" and 1 in fixed and all(x.is_static for x in (*pairs[0], was.outputs[0])):
            yield 1, self._reshaped(was.inputs[0].dims, was.outputs[0].dims, node.inputs[1].array, changes)
        elif node.op == "Resize" and 3 in fixed and node.optional(3):
            yield 3, self._sizes(node, changes)
        elif node.op in RECURRENT and (batch := changes.get(1 - node.get("layout", 0))):
            for k in fixed.intersection((4, *_INITIAL_STATES)):
                axis = 1 - node.get("layout", 0) if k in _INITIAL_STATES else 0
                yield k, _repeated(node.inputs[k].array, {axis: batch})
        elif node.op in (*_BROADCASTS, "Concat"):
            yield from _resized_operands(node, pairs, fixed)
        elif node.op in ("GridSample", "MatMul") and self.batch and _have_the_batch(was.inputs, self.batch[0]):
            yield from ((k, _repeated(node.inputs[k].array, {0: self.batch})) for k in sorted(fixed))
        elif node.op == "Expand" and 1 in fixed:
            sizes = node.inputs[1].array.copy()
            for axis, (before, after) in changes.items():
                if -(k := axis - node.inputs[0].rank) <= len(sizes) and sizes[k] == before:
                    sizes[k] = after
            yield 1, sizes
        elif node.op == "Slice" and (2 in fixed or "ends" in node.attrs):
            for axis, end in zip(node.get("axes") or range(len(node["ends"])), node["ends"], strict=True):
                before, after = changes.get(axis % node.inputs[0].rank, (0, 0))
                require(not 1 < before == end < after, f"it ends at the old size {end}")
        elif node.op in POOLS and any(axis > 1 for axis in changes):
            require(tuple(node["kernel_shape"]) != was.inputs[0].dims[2:], "its window is the whole of the old size")

    def _reshaped(self, source: Shape, result: Shape, target: Array, changes: Mapping[int, tuple[int, int]]) -> Array:
        """Returns a Reshape's new target shape. Each changed input axis must map to one output axis, which scales."""
        sizes, old_sizes = list(result), {size for _, size in self.new_sizes}
        for axis, (before, after) in changes.items():
            axes_out = _output_axes(outer := math.prod(source[:axis]), before, result)
            if self.batch and before != self.batch[0]:
                axes_out = _axes_with_the_batch(outer, self.batch[0], axes_out, result)
            if len(axes_out) > 1:
                same = [k for k in axes_out if result[k] == before]
                free = [k for k in axes_out if target[k] == -1]
                traced = any(target[k] in old_sizes for k in axes_out)
                axes_out = (same or free or axes_out)[:1] if before == 1 else same or ([] if traced else free)
            holds = f"its shape {target.tolist()} holds the old size {before}"
            require(len(axes_out) == 1 and sizes[axes_out[0]] * after % before == 0, holds)
            sizes[axes_out[0]] = sizes[axes_out[0]] * after // before
        return np.where((target <= 0) & ((target < 0) | np.equal(sizes, result)), target, sizes)

    def _sizes(self, node: Node, changes: Mapping[int, tuple[int, int]]) -> Array:
        """Returns a Resize's new `sizes`. One that matched an earlier tensor tracks it, and an unrelated one stays."""
        sizes, rank = node.inputs[3].array.copy(), node.inputs[0].rank
        for index, axis in enumerate(axis % rank for axis in node.get("axes") or range(rank)):
            size = int(sizes[index])
            if axis in changes and size == changes[axis][0]:
                sizes[index] = changes[axis][1]
            elif len(new := self.new_sizes.get((axis, size), set())) == 1 and axis > 1:
                (sizes[index],) = new
            elif axis in changes:
                is_traced = new or size % changes[axis][0] == 0 or changes[axis][0] % size == 0
                require(not is_traced, f"its `sizes` hold {size}, which comes from the old size {changes[axis][0]}")
        return sizes


def _fixed_operands(was: Node, node: Node) -> set[int]:
    """Returns the indices of the constants that have not followed the new size by themselves."""
    pairs = enumerate(zip(was.inputs, node.inputs, strict=True))
    return {k for k, (a, b) in pairs if a.is_constant and b.is_constant and _is_same(a, b)}


def _have_the_batch(operands: Sequence[Tensor], batch: int) -> bool:
    """Returns whether each operand has one matrix or map for each sample. A single one would broadcast."""
    return batch > 1 and all(x.shape and len(x.shape) > 2 and x.shape[0] == batch for x in operands)


def _is_same(a: Tensor, b: Tensor) -> bool:
    return not b.folded or np.array_equal(a.array, b.array)


def _output_axes(outer: int, size: int, result: Shape) -> list[int]:
    """Returns the output axes of a Reshape that an input axis overlaps or, if its size is 1, touches."""
    spans = [(math.prod(result[:k]), math.prod(result[: k + 1])) for k in range(len(result))]
    if size == 1:
        return [k for k, (start, end) in enumerate(spans) if start <= outer <= end]
    return [k for k, (start, end) in enumerate(spans) if start < min(end, outer * size) and outer < end]


def _axes_with_the_batch(outer: int, batch: int, overlapped: list[int], result: Shape) -> list[int]:
    """Returns the output axes that may take the batch from an input axis into which it was merged.

    This is a guess, which running both sizes then checks. The batch most often splits off first.
    """
    first = _output_axes(outer, batch, result)
    own = [k for k in (*first, *(overlapped if batch > 1 else ())) if result[k] == batch]
    return own[:1] or (first if len(first) == 1 and len(overlapped) > 1 and batch > 1 else overlapped)


def _resized_operands(
    node: Node, pairs: Sequence[tuple[Tensor, Tensor]], fixed: set[int]
) -> Iterator[tuple[int, Array]]:
    """Yields the index and new value of each constant that is broadcast or concatenated with a resized operand."""
    changes = {axis - x.rank: sizes for was, x in pairs for axis, sizes in _changes(was, x).items()}
    if node.op == "Concat":
        changes.pop(node.axis() - node.inputs[0].rank, None)
    else:
        changes = {axis: sizes for axis, sizes in changes.items() if sizes[0] > 1}
    return ((k, _repeated(node.inputs[k].array, changes)) for k in sorted(fixed))


def _for_the_new_shape(values: Array, old: Tensor, new: Tensor) -> Array:
    """Returns an Expand's constant operand after its shape operand has followed, as for a recurrent layer's state."""
    sizes = enumerate(zip(old.array.tolist(), new.array.tolist(), strict=True), -old.size) if old.is_constant else ()
    return _repeated(values, {axis: (before, after) for axis, (before, after) in sizes if 1 < before != after})


def _repeated(values: Array, changes: Mapping[int, tuple[int, int]]) -> Array:
    for axis, (before, after) in changes.items():
        if -values.ndim <= axis < values.ndim and values.shape[axis] == before:
            first = values.take([0], axis)
            require((values == first).all(), f"a constant of shape {list(values.shape)} holds the old size {before}")
            values = first.repeat(after, axis)
    return values
