"""Estimates DLA's time: a pass costs a fixed time, plus the larger of its compute and its memory time."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from operators.ir import Graph, Node, Tensor
from operators.ir.graph import FLOATS
from operators.ir.integers import ceil_div
from operators.ir.kinds import CONVS, SLICES
from rewriter.results.timing import ByPrecision, Estimate
from rewriter.targets.chips import MacArray, Speed
from rewriter.targets.passes import Pass, passes
from rewriter.targets.placement import Placement
from rewriter.targets.sparsity import is_sparse

ATOM_BYTES = 32  # a pixel's channels are stored in multiples of this
_IMAGE_CHANNELS = 4
# The factor by which a part of the estimate may be off, with and without published timings to go by.
_MEASURED_SPREAD, _UNMEASURED_SPREAD = 1.6, 3.0
_NEVER_TIMED = ("Slice", "Split", "Concat", "Resize", "ConvTranspose", "Transpose", "LRN", "ReduceMax", "GlobalMaxPool")


class Price(NamedTuple):
    """The estimated time of one pass, its lower and upper bounds, and its memory traffic."""

    ms: float = 0
    low: float = 0
    high: float = 0
    bytes: int = 0


class Timed(NamedTuple):
    estimate: Estimate
    layers: dict[Node, ByPrecision]  # each pass's time, keyed by its first layer


def estimate(graph: Graph, placement: Placement, speed: Speed, in_fp16: Collection[Tensor]) -> Timed:
    """Returns the estimated time, in total and per pass. `in_fp16` holds the tensors that INT8 leaves in FP16."""
    producers, consumers, results = graph.producers(), graph.consumers(), set(graph.outputs)
    prices: dict[Node, tuple[Price, Price]] = {}
    overheads = []
    for loadable in placement.loadables:
        inside = set(loadable)
        entering = {x for node in loadable for x in node.reads if not x.is_constant and producers.get(x) not in inside}
        leaving = {y for node in loadable for y in node.writes if not inside.issuperset(consumers.get(y, ()))}
        for each in passes(loadable, leaving | results):
            prices[each.layers[0]] = price(each, speed, False, entering), Price()
        for each in passes(loadable, leaving | results, in_fp16):
            fp16_price, _ = prices.get(each.layers[0], (Price(), None))
            prices[each.layers[0]] = fp16_price, price(each, speed, not each.in_fp16, entering)
        ends = [(x, producers[x]) for x in entering if x in producers]
        ends += [(y, reader) for y in leaving for reader in consumers[y] if reader not in inside]
        reformatted = {x for x, node in ends if placement.device[node] in ("gpu", "edge")}
        has_trip = any(placement.device[node] == "gpu" for _, node in ends)
        trip_ms = speed.trip_ms if has_trip else 0.0
        overheads.append(speed.loadable_ms + trip_ms + reformat_ms(reformatted, speed))

    def total(field: str, overhead: float) -> ByPrecision:
        fp16, int8 = (sum(getattr(pair[k], field) for pair in prices.values()) + overhead for k in (0, 1))
        return ByPrecision(fp16, int8)

    fixed = sum(overheads)
    ms, low, high = total("ms", fixed), total("low", fixed / _MEASURED_SPREAD), total("high", fixed * _MEASURED_SPREAD)
    found = Estimate(ms.fp16, ms.int8, low, high, total("bytes", 0), len(prices), tuple(overheads), speed.mhz)
    return Timed(found, {node: ByPrecision(fp16.ms, int8.ms) for node, (fp16, int8) in prices.items()})


def reformat_ms(tensors: Collection[Tensor], speed: Speed) -> float:
    return sum(x.size for x in tensors if x.is_static) * speed.reformat_ns / 1e6


def layers_ms(layers: Sequence[Node], speed: Speed) -> ByPrecision:
    """Returns the estimated time of these layers alone, without the overhead of a loadable."""
    fused = passes(layers, ())
    fp16, int8 = (sum(price(each, speed, is_int8).ms for each in fused) for is_int8 in (False, True))
    return ByPrecision(fp16, int8)


def mixed_ms(layers: Sequence[Node], speed: Speed, in_fp16: Collection[Tensor], outside: Collection[Tensor]) -> float:
    """Returns the same for a mix of precisions. `outside` has the tensors that other layers read, or the model gets."""
    return sum(price(each, speed, not each.in_fp16, outside).ms for each in passes(layers, outside, in_fp16))


def price(each: Pass, speed: Speed, int8: bool, entering: Collection[Tensor] = ()) -> Price:
    head, width, reads = each.layers[0], 1 if int8 else 2, each.reads
    if head.op == "Concat" and all(x.dims[1] * width % ATOM_BYTES == 0 for x in head.inputs[:-1]):
        return Price()  # its operands are written in place
    read = [x.size * width if x.is_constant else _stored_bytes(x, width) for x in reads if x.dtype in FLOATS]
    written, result = sum(_stored_bytes(y, width) for y in each.writes), each.writes[0]
    cycles = (written if head.op in (*CONVS, *SLICES) else max([written, *read[:1]])) / speed.stream_bytes
    if head.op in SLICES:
        cycles *= 2  # no unit computes it, so it is taken to be a read and then a write
    if each.has_silu:
        cycles *= speed.silu_factor
    if head.op in CONVS:
        is_image = head.inputs[0] in entering and head.inputs[0].dims[1] <= _IMAGE_CHANNELS
        cycles = max(cycles, _conv_cycles(head, speed.int8 if int8 else speed.fp16, is_image))
        read[0] = read[0] * _IMAGE_CHANNELS * width // ATOM_BYTES if is_image else read[0]
    elif head.op in ("Softmax", "Transpose"):
        cycles += result.size * (speed.softmax_cycles if head.op == "Softmax" else speed.transpose_cycles)
    elif head.op == "Slice":
        read[0] = written
    moved = sum(read) + written
    busy = max(cycles / speed.mhz / 1e3, moved / speed.dram_gb_per_s / 1e6)
    setup_ms = speed.slice_ms if head.op in SLICES else speed.pass_ms
    fixed = setup_ms * result.dims[0] * len(each.writes)  # a Split is a Slice for each of its results
    spread = _UNMEASURED_SPREAD if head.op in _NEVER_TIMED else _MEASURED_SPREAD
    return Price(
        busy + fixed, busy / spread + fixed / _UNMEASURED_SPREAD, busy * spread + fixed * _UNMEASURED_SPREAD, moved
    )


def _conv_cycles(conv: Node, array: MacArray, is_image: bool) -> float:
    """Returns the MAC array's cycles for a Conv. A depthwise one is slow: it fills one input channel per block."""
    outputs, inputs, rows, columns = conv.inputs[1].dims
    batch, _, height, width = conv.outputs[0].dims
    if conv.op == "ConvTranspose":
        (inputs, outputs), (height, width) = (outputs, inputs), conv.inputs[0].dims[2:]
    # For an image input, the pixels under one row of the kernel share a block.
    depth = _padded(_IMAGE_CHANNELS * columns, array.inputs) if is_image else columns * _padded(inputs, array.inputs)
    pixels = batch * height * _padded(width, array.pixels)
    gain = array.sparse_gain if inputs > array.inputs and is_sparse(conv) else 1  # one block cannot be halved
    return pixels * rows * depth * _padded(outputs, array.outputs) / array.macs / gain


def _stored_bytes(x: Tensor, width: int) -> int:
    batch, channels, *rest = x.dims if x.rank > 1 else (1, x.size)
    return batch * _padded(channels * width, ATOM_BYTES) * math.prod(rest)


def _padded(count: int, block: int) -> int:
    return ceil_div(count, block) * block
