"""Builds the graph that the passes work on: pins and infers shapes, folds constants and inlines function calls.

Gradient nodes are expanded here too, so that the passes see only ordinary nodes.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import onnx

from operators.base import Builder
from operators.base.builder import OPSET
from operators.gradient.tape import GradientReader, LostGradient, Tape
from operators.ir import ABSENT, Decline, Graph, Node
from operators.ir.bodies import function_body
from operators.ir.kinds import POOLS
from operators.ir.reader import versions
from operators.ir.simplify import InvalidNodeError, Simplifier
from operators.registry import Registry
from rewriter.errors import InputError
from rewriter.frontend import opsets, shapes
from rewriter.frontend.export import value_info
from rewriter.frontend.file import Model, ModelFile
from rewriter.frontend.folding import FoldingLimit
from rewriter.frontend.gradients import gradients_in
from rewriter.frontend.names import assign_names
from rewriter.frontend.protos import callee, functions_of
from rewriter.frontend.weights import Weight

__all__ = ["Model", "prepare"]

_OLDEST_FOR_DLA = 13


def prepare(
    file: ModelFile,
    *,
    input_shapes: Mapping[str, Sequence[int]],
    static: bool,
    keep_functions: bool,
    registry: Registry | None = None,
    skip: Collection[str] = (),
) -> Model:
    """Returns the model, ready for the passes.

    With `static`, every input gets a static shape, and nodes are upgraded to at least opset 13 where possible. With
    `keep_functions`, a call of one of the model's functions stays one node, with the body in its `members`.
    Gradient nodes are expanded, unless `skip` has their type or their label.
    """
    proto = file.proto
    graph, simplifier = read_model(file, registry or Registry(), expands_gradients=True, skip=skip)
    _mark_main_weights(graph)

    declared = [tensor.shape for tensor in graph.inputs]
    notices = [*file.notices, *_default_notices(proto), *shapes.pin(graph, input_shapes, static=static)]
    pinned = declared != [tensor.shape for tensor in graph.inputs]

    name_counts = Counter(function.name for function in proto.functions)
    keep_functions &= not gradients_in(proto)  # a gradient reads the tensors inside a call

    def keeps_call(node: Node) -> bool:
        return keep_functions and name_counts[node.op] == 1  # TensorRT tells functions apart by their names alone

    simplifier = replace(simplifier, frugal=not static, strict=True, keeps_call=keeps_call)
    try:
        with FoldingLimit.of(file).counting():
            graph = simplifier.graph(graph)
    except InvalidNodeError as error:
        raise InputError(_invalid(error, pinned)) from error
    except LostGradient as error:
        raise InputError(f"{error}; take that step out of what is differentiated") from error
    except Decline as error:
        raise InputError(f"a node is not valid ONNX: {error}; export the model again") from error
    if invalid := [node for node in graph.nodes if node in simplifier.invalid]:
        more = f" (nor are {len(invalid) - 1} more)" if invalid[1:] else ""
        notices.append(f"{objection(invalid[0], 'is not valid ONNX' + more, simplifier.invalid[invalid[0]])}.")
    if static:
        graph = opsets.at_least(graph, _OLDEST_FOR_DLA)
    if pinned:
        for tensor in (*graph.inputs, *graph.outputs, *(y for node in graph.walk() for y in node.writes)):
            if tensor.info is not None and tensor.info.name:
                tensor.info = value_info(tensor, refresh=True)
    assign_names(graph)
    return Model(graph, versions(proto.opset_import).get("", OPSET), file, static, notices, pinned)


def as_stored(file: ModelFile, registry: Registry) -> Graph:
    """Returns the graph as TensorRT's parser sees it: with its declared inputs and all its nodes, none folded."""
    graph, simplifier = read_model(file, registry)
    pools = {tuple(node.outputs): node for node in graph.nodes if node.is_op(*POOLS)}  # inference respells some
    with FoldingLimit.of(file).counting():
        graph = replace(simplifier, frugal=True, keeps_nodes=True).graph(graph)
    nodes = [pools.get(tuple(node.outputs), node) for node in graph.nodes]
    computed = {y for node in nodes for y in node.writes}
    for y in graph.outputs:
        if y.is_constant and y not in computed:  # the parser adds a layer for it
            nodes.append(Node("Identity", [y], [replace(y)], name=y.name))
    graph = graph.with_nodes(nodes)
    pending = list(graph.walk())
    while pending:
        node = pending.pop()
        pending += Graph(list(node.members), [], []).walk()
        for tensor in node.writes:
            tensor.data = None
    return graph


def read_model(
    file: ModelFile, registry: Registry, *, expands_gradients: bool = False, skip: Collection[str] = ()
) -> tuple[Graph, Simplifier]:
    """Returns the file's graph, and a simplifier that can inline its functions."""
    reader = GradientReader(versions(file.proto.opset_import), lambda tensor: Weight(tensor, file.folder))
    try:
        graph = reader.graph(file.proto.graph)
    except Decline as error:
        raise InputError(f"{error}, which is the limit; store it as a dense tensor in external data") from error
    functions = functions_of(file.proto)
    is_taped = expands_gradients and gradients_in(file.proto)
    tape = Tape(registry.for_gradient, registry.decompose, reader.variables, skip) if is_taped else None

    def body_of(node: Node) -> Graph | None:
        if tape and (expansion := tape.body_of(node)):
            return expansion
        function = functions.get(callee(node.source)) if functions and node.source else None
        return None if function is None else function_body(function, node, reader)

    return graph, Simplifier(body_of=body_of, infer_foreign=partial(_infer_by_rewriting, registry))


def _mark_main_weights(graph: Graph) -> None:
    assert graph.source is not None
    initializers = list(graph.source.initializer)
    own = {id(proto) for proto in initializers}
    for tensor in (tensor for node in graph.nodes if node.subgraphs for tensor in node.reads):
        if isinstance(tensor.data, Weight):
            tensor.data.in_main_graph = id(tensor.data.proto) in own


def _default_notices(proto: onnx.ModelProto) -> list[str]:
    weights = {tensor.name for tensor in proto.graph.initializer}
    names = [repr(info.name) for info in proto.graph.input if info.name in weights]
    if not names:
        return []
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return [f"An input that has an initializer is a constant to TensorRT, so it is no longer an input: {listed}."]


def _invalid(error: InvalidNodeError, pinned: bool) -> str:
    if pinned:
        return f"{objection(error.node, 'does not take these shapes', str(error))}; give others with --input-shape"
    return f"{objection(error.node, 'is not valid ONNX', str(error))}; export the model again"


def objection(node: Node, verdict: str, reason: str) -> str:
    reason = "".join(filter(str.isprintable, reason)).removeprefix("[ShapeInferenceError] ").rstrip(". ")
    return f"{node.op} node {node.label!r} {verdict}: {reason}"


def _infer_by_rewriting(registry: Registry, node: Node) -> None:
    """Infers the output types and shapes of a non-standard operator, such as ONNX Runtime's, by decomposing it."""
    trial = replace(node, outputs=[y if y is ABSENT else replace(y) for y in node.outputs])
    with suppress(Decline), Builder(node.label, decompose=registry.decompose) as builder:
        for y, result in zip(node.outputs, builder.decompose(trial), strict=False):
            if y is not ABSENT and result is not None:
                y.dtype, y.shape = result.dtype, result.shape
