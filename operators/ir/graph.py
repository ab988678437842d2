"""The graph that targets judge, operators read and the driver builds."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx
from onnx import TensorProto

from operators.ir import schemas
from operators.ir.decline import Decline, require

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Dim: TypeAlias = int | str | None  # a size, the name of an open dimension, or unknown

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
_OPEN_DIMS = frozenset((str, type(None)))

Operand: TypeAlias = "Tensor | Array | np.generic | float | Sequence[float] | None"


class NodeWriter(Protocol):
    """What arithmetic on tensors adds its nodes to."""

    def op(self, op: str, *inputs: Operand) -> Tensor: ...


active_builder: ContextVar[NodeWriter] = ContextVar("active_builder")


class Stored(Protocol):
    """A constant that stays as the file had it, possibly on disk, until its values are needed."""

    def read(self) -> Array: ...


@dataclass(frozen=True)
class Bounds:
    """What is known of a tensor's values."""

    low: float = -math.inf
    high: float = math.inf
    finite: bool = True  # False where inf or NaN may occur, in FP16 too, so that 0 * x is not 0
    observed: bool = False  # the range rests on the user's inputs, not on a proof
    cleaned: bool = False  # finite whatever it is computed from, since the model has dealt with NaN and inf by here


@dataclass(eq=False, repr=False)
class Tensor:
    """One value of a graph. Arithmetic on it adds nodes to the active Builder."""

    name: str
    dtype: int = TensorProto.UNDEFINED  # also for sequences and other values that are not tensors
    shape: tuple[Dim, ...] | None = None
    data: Array | Stored | None = None
    bounds: Bounds = Bounds()
    generated: bool = False  # the name is only a proposal, made unique before the model is written
    info: onnx.ValueInfoProto | None = None  # as declared or inferred, with the full type
    folded: bool = False  # a constant to us, but in the file the result of a node

    __array_ufunc__ = None  # so that `array * tensor` reaches __rmul__

    @classmethod
    def constant(cls, name: str, values: npt.ArrayLike) -> Tensor:
        array = np.asarray(values)
        return cls(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array, generated=True)

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def is_static(self) -> bool:
        return self.shape is not None and _OPEN_DIMS.isdisjoint(map(type, self.shape))

    @property
    def array(self) -> Array:
        """The values, which must not be changed in place. Declines unless they are constant."""
        if self.data is None:
            raise Decline("an operand that must be a constant is computed at run time")
        return self.data if isinstance(self.data, np.ndarray) else self.data.read()

    @property
    def dims(self) -> Shape:
        """The shape. Declines unless it is static."""
        if not self.is_static:
            raise Decline("a shape is not static")
        return self.shape  # type: ignore[return-value]

    @property
    def rank(self) -> int:
        if self.shape is None:
            raise Decline("a rank is not known")
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        require(self.dtype, "an element type is not known")
        return onnx.helper.tensor_dtype_to_np_dtype(self.dtype)

    def length(self, axis: int) -> int:
        """The size of one axis. Declines if that axis is open."""
        dim = None if self.shape is None else self.shape[axis]
        if not isinstance(dim, int):
            raise Decline(f"the length of axis {axis} is not static")
        return dim

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {TensorProto.DataType.Name(self.dtype)}, {self.shape})"

    def __add__(self, other: Operand) -> Tensor:
        return active_builder.get().op("Add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return self + other

    def __sub__(self, other: Operand) -> Tensor:
        return active_builder.get().op("Sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return active_builder.get().op("Sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return active_builder.get().op("Mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return self * other

    def __truediv__(self, other: Operand) -> Tensor:
        return active_builder.get().op("Div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return active_builder.get().op("Div", other, self)

    def __matmul__(self, other: Operand) -> Tensor:
        return active_builder.get().op("MatMul", self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return active_builder.get().op("MatMul", other, self)

    def __neg__(self) -> Tensor:
        return self * -1


ABSENT = Tensor("")  # stands for an optional input or output that is left out


@dataclass(frozen=True)
class Origin:
    """Where a new node came from."""

    node: str  # the label of the node in the user's model
    op: str
    operators: tuple[str, ...] = ()  # the operator that rewrote it, then those that legalised the parts
    merged_into: str = ""  # the label of the model's own layer, if this is that layer with a neighbour folded in


@dataclass(frozen=True)
class Hold:
    """Why a node stays on the GPU as it is, whatever DLA would take."""

    reason: str
    float32: bool = False  # and FP16 would ruin it there too


@dataclass(eq=False, repr=False)
class Node:
    """One operation, to be read at its own `opset`. Passes make new nodes and leave old ones as they are."""

    op: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    attrs: dict[str, Any] = field(default_factory=dict)  # str, numbers, lists, arrays, Graph; bytes if not UTF-8
    name: str = ""
    domain: str = ""  # empty for the standard operators
    opset: int = 17  # the version of `domain`
    source: onnx.NodeProto | None = None  # lends its attributes and metadata; drop it when `attrs` change
    origin: Origin | None = None  # None for a node of the user's model
    hold: Hold | None = None
    members: tuple[Node, ...] = ()  # the spelled-out nodes that a recognised form stands for

    @property
    def label(self) -> str:
        """What reports and --skip call this node: its name, which may be empty, else its first output's."""
        return self.name or next((tensor.name for tensor in self.outputs if tensor.name), self.op)

    @property
    def source_label(self) -> str:
        """The label of the node in the user's model that this one is, or came from."""
        return self.origin.merged_into or self.origin.node if self.origin else self.label

    @property
    def source_op(self) -> str:
        """The type of that node."""
        return self.origin.op if self.origin else self.op

    @property
    def schema(self) -> onnx.defs.OpSchema | None:
        return schemas.find(self.op, self.opset, self.domain)

    def is_op(self, *ops: str) -> bool:
        return self.op in ops and not self.domain

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) and self.inputs[index] is not ABSENT else None

    def get(self, name: str, default: Any = None) -> Any:
        """A parameter by its name in the schema, be it an attribute or, as in later opsets, a constant input.

        Inputs come back as numbers or lists. One that is computed at run time declines.
        """
        if name in self.attrs:
            return self.attrs[name]
        index = schemas.input_names(self.op, self.opset, self.domain).get(name)
        if index is not None and (tensor := self.optional(index)) is not None:
            require(tensor.is_constant, f"`{name}` is computed at run time")
            return tensor.array.tolist()
        return schemas.defaults(self.op, self.opset, self.domain).get(name, default)

    def __getitem__(self, name: str) -> Any:
        value = self.get(name)
        require(value is not None, f"`{name}` is not given")
        return value

    def axis(self, name: str = "axis") -> int:
        """A parameter that names an axis of the first input, counted from the front."""
        axis = int(np.reshape(self[name], -1)[0])
        return axis + self.inputs[0].rank if axis < 0 else axis

    @property
    def subgraphs(self) -> list[Graph]:
        if not self.attrs or Graph not in map(type, self.attrs.values()):  # every pass asks this of every node
            return []
        return [value for value in self.attrs.values() if isinstance(value, Graph)]

    @property
    def reads(self) -> list[Tensor]:
        """Every tensor that the node uses, those that its subgraphs take from outside included."""
        found = [tensor for tensor in self.inputs if tensor is not ABSENT]
        for graph in self.subgraphs:
            found += graph.captures()
        return found

    @property
    def writes(self) -> list[Tensor]:
        return [tensor for tensor in self.outputs if tensor is not ABSENT]

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.op}({self.inputs})"


@dataclass(eq=False, repr=False)
class Graph:
    """Nodes in order of execution. A subgraph uses the very Tensor objects of the graphs around it."""

    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
    source: onnx.GraphProto | None = None  # lends its name and metadata

    def with_nodes(self, nodes: Sequence[Node]) -> Graph:
        return Graph(list(nodes), self.inputs, self.outputs, self.source)

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.walk()

    def captures(self) -> list[Tensor]:
        """The tensors that this graph uses and does not define, constants included."""
        own = {*self.inputs, *(tensor for node in self.nodes for tensor in node.outputs)}
        used = (*(tensor for node in self.nodes for tensor in node.reads), *self.outputs)
        return [tensor for tensor in dict.fromkeys(used) if tensor not in own]

    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.writes}

    def consumers(self) -> dict[Tensor, list[Node]]:
        users: dict[Tensor, list[Node]] = {}
        for node in self.nodes:
            for tensor in dict.fromkeys(node.reads):
                users.setdefault(tensor, []).append(node)
        return users

    def upstream(self, tensors: Iterable[Tensor]) -> list[Node]:
        """Returns the nodes that these tensors depend on, in order of execution."""
        needed, found = set(tensors), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.reads)
                found.append(node)
        return found[::-1]

    def downstream(self, tensors: Iterable[Tensor]) -> list[Node]:
        """Returns the nodes that depend on these tensors, in order of execution."""
        reached, found = set(tensors), []
        for node in self.nodes:
            if not reached.isdisjoint(node.reads):
                reached.update(node.writes)
                found.append(node)
        return found

    def pruned(self) -> Graph:
        """The graph without the nodes that no output depends on."""
        return self.with_nodes(self.upstream(self.outputs))


def activations(graph: Graph) -> list[Tensor]:
    """The float tensors that the graph is given or computes, in order."""
    tensors = (*graph.inputs, *(tensor for node in graph.nodes for tensor in node.writes))
    return [tensor for tensor in tensors if tensor.dtype in FLOATS]


def clone(graph: Graph) -> tuple[Graph, dict[Tensor, Tensor]]:
    """Returns a graph whose tensors and nodes can be renamed freely, and each old tensor's copy. Weights are shared."""
    copies = {ABSENT: ABSENT}

    def tensors(old: list[Tensor]) -> list[Tensor]:
        return [copies.get(x) or copies.setdefault(x, copy.copy(x)) for x in old]

    def node(old: Node) -> Node:
        attrs = {name: whole(value) if isinstance(value, Graph) else value for name, value in old.attrs.items()}
        members = tuple(map(node, old.members))
        return replace(old, inputs=tensors(old.inputs), outputs=tensors(old.outputs), attrs=attrs, members=members)

    def whole(old: Graph) -> Graph:
        return Graph(list(map(node, old.nodes)), tensors(old.inputs), tensors(old.outputs), old.source)

    return whole(graph), copies


def substitute(node: Node, mapping: Mapping[Tensor, Tensor]) -> Node:
    """The node with tensors replaced, in its subgraphs too. It is the same object if it has none of them."""
    if not any(tensor in mapping for tensor in (*node.reads, *node.writes)):
        return node

    def swap(tensors: list[Tensor]) -> list[Tensor]:
        return [mapping.get(tensor, tensor) for tensor in tensors]

    def inside(graph: Graph) -> Graph:
        return Graph(
            [substitute(inner, mapping) for inner in graph.nodes], graph.inputs, swap(graph.outputs), graph.source
        )

    attrs = {name: inside(value) if isinstance(value, Graph) else value for name, value in node.attrs.items()}
    members = tuple(substitute(member, mapping) for member in node.members)
    return replace(node, inputs=swap(node.inputs), outputs=swap(node.outputs), attrs=attrs, members=members)
