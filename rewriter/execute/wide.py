"""Runs a model in float64, a node at a time, since no runtime has every kernel in that type."""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper, parser

from operators.ir import Array, schemas
from operators.ir.reader import standard_domain, versions
from rewriter.execute import rounding
from rewriter.execute.backend import RunError, one_line
from rewriter.execute.ceil_pools import can_pad_first
from rewriter.execute.runners import Runner
from rewriter.frontend import probe
from rewriter.frontend.feeds import Feed, arrays, is_float
from rewriter.frontend.file import ModelFile
from rewriter.frontend.protos import copy_fields

Kernel = Callable[[Feed], Feed]

_BELOW_FLOAT64 = (*rounding.HALF_TYPES, TensorProto.FLOAT)
# Each of these operators is linear in each of its first N operands, taken one at a time.
_LINEAR = {"Conv": 3, "ConvTranspose": 3, "AveragePool": 1, "GlobalAveragePool": 1, "Resize": 1, "Upsample": 1}
# Some releases of ONNX Runtime accept float64 for these, but compute in float32 or give wrong results.
_UNRELIABLE_IN_FLOAT64 = ("Shrink", "GroupNormalization", "Gelu", "SplitToSequence")
_MAGNIFIED = 2.0**20  # perturbations are scaled up to this size, which is far above any bias


class NoFloat64KernelError(RunError):
    """No installed runtime computes an operator correctly in float64. Float32 rounding would look like a slope."""


class Float64Runner:
    """Runs a model in float64. The first run is the anchor: differences from it have float64 precision."""

    def __init__(self, file: ModelFile) -> None:
        self.file = probe.copy_of(probe.inlined(file))
        graph = self.file.proto.graph
        rounding.retype(graph, folder := str(file.folder or ""), _BELOW_FLOAT64, TensorProto.DOUBLE)
        self.weights = {tensor.name: numpy_helper.to_array(tensor, folder) for tensor in graph.initializer}
        del graph.initializer[:]
        self.steps = [(node, list(dict.fromkeys(probe.reads(node)))) for node in graph.node]
        self.last_use = {name: index for index, (_, reads) in enumerate(self.steps) for name in reads}
        self.last_use |= dict.fromkeys(probe.output_names(file.proto), len(self.steps))
        self.kernels: dict[int, Kernel] = {}

    def run(self, feed: Feed) -> Feed:
        """Returns the values of all tensors."""
        values = self.weights | {name: _cast_floats(value, np.float64) for name, value in feed.items()}
        for index in range(len(self.steps)):
            values |= self._step(index, values)
        return values

    def rerun(self, values: Feed, changes: Feed) -> Feed:
        """Returns the outputs after applying `changes` to an earlier run's `values`. Only affected nodes run again."""
        fresh = dict(changes)
        for index, (_, reads) in enumerate(self.steps):
            if any(name in fresh for name in reads):
                fresh |= self._step(index, ChainMap(fresh, values))
                fresh = {name: value for name, value in fresh.items() if self.last_use.get(name, 0) > index}
        return {name: fresh.get(name, values[name]) for name in probe.output_names(self.file.proto)}

    def _step(self, index: int, values: Mapping[str, Any]) -> Feed:
        node, reads = self.steps[index]
        operands = {name: values[name] for name in reads if name in values}
        if index not in self.kernels:
            self.kernels[index] = self._kernel(node, operands)
        return {name: _cast_floats(value, np.float64) for name, value in self.kernels[index](operands).items()}

    def _kernel(self, node: NodeProto, anchor: Feed) -> Kernel:
        if host := self.file.host_operator(node):
            return lambda given: dict(zip(node.output, host([given.get(name) for name in node.input]), strict=False))
        flags = {each.name for each in node.attribute if each.i}
        may_overhang = node.op_type == "AveragePool" and flags >= {"ceil_mode", "count_include_pad"}
        if may_overhang and not can_pad_first(node) and _averages_overhang():
            raise NoFloat64KernelError("the installed ONNX Runtime gets this AveragePool's last window wrong")
        if node.op_type not in _UNRELIABLE_IN_FLOAT64:
            with suppress(RunError):
                (double := self._on_the_runtime(node, anchor, np.float64))(anchor)  # some fail only when run
                return double
        try:
            single = self._on_the_runtime(node, anchor, np.float32)
            want = single(anchor)
        except RunError:
            return _interpreted(self._single_node_model(node, anchor).proto)
        if node.op_type in _LINEAR:
            return _linearised(single, anchor, node.input[: _LINEAR[node.op_type]])
        with suppress(RunError):  # the reference evaluator has bugs, so check it against ONNX Runtime's float32
            double = _interpreted(self._single_node_model(node, anchor).proto)
            got = double(anchor)
            if all(_is_close(values, arrays(got).get(name, np.empty(0))) for name, values in arrays(want).items()):
                return double

        def only_at_the_anchor(given: Feed) -> Feed:
            if any(given[name] is not anchor[name] for name in anchor):
                raise NoFloat64KernelError(f"the installed runtimes cannot compute this {node.op_type} in float64")
            return want

        return only_at_the_anchor

    def _on_the_runtime(self, node: NodeProto, anchor: Feed, dtype: type) -> Kernel:
        domain = standard_domain(node.domain)
        formals = schemas.input_type_names(node.op_type, versions(self.file.proto.opset_import).get(domain, 1), domain)
        fixed = {name for name, formal in zip(node.input, formals, strict=False) if formal == "tensor(float)"}

        def typed(given: Feed) -> Feed:
            return {name: _cast_floats(value, np.float32 if name in fixed else dtype) for name, value in given.items()}

        file = self._single_node_model(node, typed(anchor))
        if dtype is np.float32:
            rounding.retype(file.proto.graph, "", (TensorProto.DOUBLE,), TensorProto.FLOAT)
        runner = Runner(file, "ort-cpu")
        return lambda given: runner.infer(typed(given))

    def _single_node_model(self, node: NodeProto, operands: Feed) -> ModelFile:
        model = ModelProto()
        copy_fields(self.file.proto, model, but=("graph",))
        inputs = [_declared(name, value) for name, value in operands.items()]
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        model.graph.CopyFrom(helper.make_graph([node], "node", inputs, outputs))
        return ModelFile(model, origin=self.file)


@cache
def _averages_overhang() -> bool:
    """Returns whether AveragePool's divisor counts cells beyond the padding, as in older ONNX Runtime releases."""
    # The first axis has a window that starts in the padding, for which the runner knows no way around the fault.
    pool = "AveragePool<kernel_shape=[2,2], strides=[2,2], pads=[0,0,1,0], ceil_mode=1, count_include_pad=1>"
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g (float[1,1,4,3] x) => (y) {{y = {pool}(x)}}')
    return bool(Runner(ModelFile(model), "ort-cpu").infer({"x": np.ones((1, 1, 4, 3), np.float32)})["y"].min() < 1)


def _declared(name: str, value: Any) -> ValueInfoProto:
    if isinstance(value, np.ndarray):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
    if not isinstance(value, list):
        raise RunError(f"{name!r} is neither a tensor nor a sequence")
    kind = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else TensorProto.DOUBLE
    return helper.make_tensor_sequence_value_info(name, kind, None)


def _cast_floats(value: Any, dtype: type) -> Any:
    if isinstance(value, list):
        return [_cast_floats(item, dtype) for item in value]
    is_real = isinstance(value, np.ndarray | np.generic) and is_float(np.asarray(value))
    return np.asarray(value, dtype) if is_real else value


def _is_close(want: Array, got: Array) -> bool:
    size = np.abs(want[np.isfinite(want)]).max(initial=0)
    return want.shape == np.shape(got) and np.allclose(got, want, 1e-3, 1e-4 * size, equal_nan=True)


def _linearised(single: Kernel, anchor: Feed, linear: Sequence[str]) -> Kernel:
    """Returns a kernel that computes f(x + d) as f(x) + f(d) - f(0), since x + d would lose a small d in float32."""
    ((result, base),) = single(anchor).items()

    @cache
    def offset(name: str) -> Array:
        return np.asarray(single(anchor | {name: np.zeros(anchor[name].shape)})[result], np.float64)

    def kernel(given: Feed) -> Feed:
        total = base.astype(np.float64)
        for name in filter(None, linear):
            if given[name] is not anchor[name] and (size := np.abs(d := given[name] - anchor[name]).max(initial=0)):
                total += (single(anchor | {name: d * (_MAGNIFIED / size)})[result] - offset(name)) * (size / _MAGNIFIED)
        return {result: total}

    # If one tensor is used as two operands, the operator is not linear in it.
    return kernel if len(set(linear)) == len(linear) else single


def _interpreted(model: ModelProto) -> Kernel:
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    node = model.graph.node[0]
    if node.op_type == "GroupNormalization" and versions(model.opset_import)[""] >= 21:
        kept = [each for each in node.attribute if each.name != "stash_type"]
        node.ClearField("attribute")
        node.attribute.extend([*kept, helper.make_attribute("stash_type", TensorProto.DOUBLE)])

    erf = np.vectorize(math.erf, otypes=[np.float64])

    class Erf(OpRun):
        """Replaces the reference evaluator's Erf, which rounds to float32."""

        def _run(self, x: Array) -> tuple[Array]:
            return (erf(x),)

    class Gelu(OpRun):
        """Replaces Gelu, which older reference evaluators expand with their float32 Erf."""

        def _run(self, x: Array, approximate: str = "none") -> tuple[Array]:
            if approximate == "tanh":
                return (x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,)
            return (x * (1 + erf(x / math.sqrt(2))) / 2,)

    @cache
    def evaluator() -> ReferenceEvaluator:
        return ReferenceEvaluator(model, new_ops=[Erf, Gelu])

    def kernel(given: Feed) -> Feed:
        try:
            with np.errstate(all="ignore"):
                return dict(zip(evaluator().output_names, evaluator().run(None, given), strict=True))
        except Exception as error:  # it raises whatever NumPy does
            raise RunError(one_line(error)) from error

    return kernel
