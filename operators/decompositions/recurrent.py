"""RNN, GRU and LSTM, unrolled.

Each gate has a MatMul of its own, so that its activation and its product join that pass.
A state of zeros is None, so that it costs nothing.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar, TypeAlias

import numpy as np

from operators.base import Array, Builder, Case, Decomposition, Input, Node, Tensor, require, weights
from operators.base.case import CaseInput
from operators.base.terms import affine, is_filled_with, real
from operators.decompositions.logic import select
from operators.ir.fp16 import FP16_BYTES

MOST_STEPS = 1024  # of both directions together
_SMALL_WEIGHTS = 1 << 19  # reading so many again at each step takes as long as the passes that it saves

State: TypeAlias = Tensor | None
Activation: TypeAlias = Callable[[Tensor], Tensor]
Step: TypeAlias = Callable[..., Sequence[Tensor]]  # (the step's number, *states) -> new states

# The parameters that each activation takes from `activation_alpha` and `activation_beta`, with their defaults.
_PARAMETERS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "LeakyRelu": {"alpha": 0.01},
    "Elu": {"alpha": 1},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Affine": {"alpha": 1, "beta": 0},
    "ScaledTanh": {"alpha": 1, "beta": 1},
}


@dataclass
class _Direction:
    """The operands of one direction. Each step's tensors have the shape (1, batch, features)."""

    b: Builder
    node: Node
    index: int
    x: Tensor
    activations: Sequence[Activation]

    def __post_init__(self) -> None:
        self.w, self.r = (self.node.inputs[operand].array[self.index].T for operand in (1, 2))
        self.hidden = len(self.r)
        self.w_bias, self.r_bias = np.split(self.parameter(3, 2 * self.r.shape[1]), 2)
        self.input_at = cache(lambda step: self.b.slice(self.x, 0, step, step + 1))
        self.joined = cache(lambda step, state: self.b.concat([self.input_at(step), state], 2))

    def parameter(self, operand: int, size: int) -> Array:
        given = self.node.optional(operand)
        return np.zeros(size, self.r.dtype) if given is None else np.asarray(given.array[self.index])

    def columns(self, values: Array, gate: int) -> Tensor:
        return self.b.constant(values[..., gate * self.hidden : (gate + 1) * self.hidden])

    def from_input(self, bias: Array, gate: int) -> Callable[[int], Tensor]:
        """What the input adds to a gate at a step."""
        w, shift = self.columns(self.w, gate), self.columns(bias, gate)
        if _reads_input_at_each_step(self.node, self.b):
            return lambda step: affine(self.input_at(step) @ w, None, shift)
        steps = affine(self.x @ w, None, shift)
        return lambda step: self.b.slice(steps, 0, step, step + 1)

    def gate(self, gate: int) -> Callable[[int, State], Tensor]:
        """x @ W + h @ R + B at a step."""
        bias = self.w_bias + self.r_bias
        inputs, r, shift = self.from_input(bias, gate), self.columns(self.r, gate), self.columns(bias, gate)
        if not _reads_input_at_each_step(self.node, self.b):
            return lambda step, h: _plus(inputs(step), h, lambda h: h @ r)
        both = self.columns(np.concatenate([self.w, self.r]), gate)
        return lambda step, h: inputs(step) if h is None else affine(self.joined(step, h) @ both, None, shift)

    def activate(self, which: int, x: Tensor) -> Tensor:
        limit = self.node.get("clip")
        return self.activations[which](x if limit is None else self.b.clip(x, -limit, limit))


def _reads_input_at_each_step(node: Node, b: Builder) -> bool:
    """Otherwise one MatMul takes the inputs of all steps, and each step slices its part out."""
    x, w, r = node.inputs[:3]
    copies = FP16_BYTES * x.length(int(node.get("layout", 0))) * (w.size + r.size)
    return w.size // w.length(0) <= _SMALL_WEIGHTS and copies <= b.limits.weight_bytes // 4


def _plus(x: Tensor, state: State, term: Callable[[Tensor], Tensor]) -> Tensor:
    return x if state is None else x + term(state)


def _activations(node: Node, b: Builder, default: Sequence[str]) -> list[Activation]:
    def apply(name: str, parameters: dict[str, float], x: Tensor) -> Tensor:
        if name == "Affine":
            return x * parameters["alpha"] + parameters["beta"]
        if name == "ScaledTanh":
            return b.tanh(x * parameters["beta"]) * parameters["alpha"]
        return b.ops(name, x, outputs=1, **dict[str, Any](parameters))[0]

    given = {key: iter(node.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    known = {name.lower(): name for name in _PARAMETERS}
    found: list[Activation] = []
    for spelling in node.attrs.get("activations", default):
        require(spelling.lower() in known, f"its activation {spelling} has no DLA form")
        name = known[spelling.lower()]
        found.append(partial(apply, name, {key: next(given[key], value) for key, value in _PARAMETERS[name].items()}))
    require(len(found) >= len(default), f"it names {len(found)} activations, not {len(default)}")
    return found


class _Recurrent(Decomposition):
    gates: ClassVar[int]
    layers_per_step: ClassVar[int]  # at the least
    states: ClassVar[int] = 1
    default_activations: ClassVar[tuple[str, ...]]

    @abstractmethod
    def cell(self, d: _Direction) -> Step: ...

    def case(self, *rest: CaseInput, steps: int = 3, dtype: type = np.float32, **attrs: Any) -> Case:
        """A batch of 2, 4 inputs and 5 hidden units."""
        ways, rows = 1 + (attrs.get("direction") == "bidirectional"), 5 * self.gates
        trained = [weights(ways, rows, 4) * 3, weights(ways, rows, 5) * 3, weights(ways, 2 * rows)]
        x = Input((2, steps, 4) if attrs.get("layout") else (steps, 2, 4), dtype)
        return Case([x, *(w.astype(dtype) for w in trained), *rest], hidden_size=5, **attrs).giving(1 + self.states)

    def generate(self) -> Iterator[Case]:
        yield self.case()
        yield self.case(None, (1, 2, 5), direction="reverse", clip=0.5)
        yield self.case(np.array([3, 2], np.int32), weights(2, 2, 5), direction="bidirectional")
        yield self.case(None, (2, 1, 5), layout=1)
        yield self.case(steps=1, dtype=np.float16)
        yield self.case(Input((2,), np.int32, (1, 3))).declined("run time")
        yield self.case(steps=500).declined("above the budget of 1,000")
        yield self.case(steps=MOST_STEPS + 1).declined(f"above {MOST_STEPS}")

    def reconstruct(self, node: Node, b: Builder) -> list[Tensor]:
        def swapped(x: Tensor) -> Tensor:
            return b.move_axis(x, 0, 1) if node.get("layout") else x

        x = swapped(real(node.inputs[0]))
        steps, batch, _ = x.dims
        backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[node["direction"]]
        lengths = np.array(node.get("sequence_lens", [steps] * batch))
        self._require_affordable(b, node, steps, len(backwards))
        require(x.size and lengths.min() > 0 and lengths.max() <= steps, "a sequence is empty, or longer than X")
        activations, each = (
            _activations(node, b, self.default_activations * len(backwards)),
            len(self.default_activations),
        )
        sequences, finals = [], []
        for index, backward in enumerate(backwards):
            initial = [node.optional(5 + which) for which in range(self.states)]
            states = [
                None if s is None or is_filled_with(s, 0) else b.slice(swapped(s), 0, index, index + 1) for s in initial
            ]
            step = self.cell(_Direction(b, node, index, x, activations[index * each :]))
            outputs, last = _unroll(b, step, states, range(steps)[:: -1 if backward else 1], lengths)
            sequences.append(b.unsqueeze(b.concat(outputs, 0), 1))
            finals.append(last)
        y = b.concat(sequences, 1)
        y = b.move_axis(y, 2, 0) if node.get("layout") else y
        return [y, *(swapped(b.concat(parts, 0)) for parts in zip(*finals, strict=True))]

    def _require_affordable(self, b: Builder, node: Node, steps: int, directions: int) -> None:
        require(steps * directions <= MOST_STEPS, f"it unrolls to {steps * directions} steps, above {MOST_STEPS}")
        b.budget.admit_layers(node.op, steps * directions * self.layers_per_step, "at least ")
        copies, most = 2 * steps * node.inputs[2].size >> 20, b.limits.weight_bytes >> 20
        require(copies <= most, f"its steps would hold {copies} MiB of weights, above {most}")


def _unroll(
    b: Builder, step: Step, states: Sequence[State], order: Sequence[int], lengths: Array
) -> tuple[list[Tensor], list[Tensor]]:
    """The output of every step and the last states. Past its length, a sequence keeps its state and gives zeros."""
    outputs = {}
    for number in order:
        new = list(step(number, *states))
        outputs[number] = new[0]
        if number >= lengths.min():
            active, zero = b.constant((number < lengths)[:, None], like=new[0]), b.constant(0, like=new[0])
            outputs[number] = new[0] * active
            new = [select(b, active, now, old or zero, now.dims) for now, old in zip(new, states, strict=True)]
        states = new
    return [outputs[number] for number in sorted(order)], new


class RNN(_Recurrent):
    """h = f(x @ W + h @ R + B), unrolled up to 1024 steps"""

    gates, layers_per_step = 1, 3
    default_activations = ("Tanh",)

    def generate(self) -> Iterator[Case]:
        yield from super().generate()
        yield self.case(activations=["Relu"])
        yield self.case(activations=["ScaledTanh"], activation_alpha=[2.0], activation_beta=[0.5])
        yield self.case(activations=["ThresholdedRelu"], activation_alpha=[1.0]).declined("ThresholdedRelu")

    def cell(self, d: _Direction) -> Step:
        gate = d.gate(0)
        return lambda number, h: [d.activate(0, gate(number, h))]


class GRU(_Recurrent):
    """z, r = f(x @ W + h @ R + B); n = g(x @ Wn + r * h @ Rn + Bn); h = n + z * (h - n), unrolled up to 1024 steps"""

    gates, layers_per_step = 3, 10
    default_activations = ("Sigmoid", "Tanh")

    def generate(self) -> Iterator[Case]:
        yield from super().generate()
        yield self.case(linear_before_reset=1, direction="bidirectional")
        yield self.case(None, (1, 2, 5), linear_before_reset=1, activations=["HardSigmoid", "Relu"])

    def cell(self, d: _Direction) -> Step:
        update_gate, reset_gate, new_gate = map(d.gate, range(3))
        new_inputs, r_new, new_bias = d.from_input(d.w_bias, 2), d.columns(d.r, 2), d.columns(d.r_bias, 2)

        def step(number: int, h: State) -> list[Tensor]:
            update, reset = (d.activate(0, gate(number, h)) for gate in (update_gate, reset_gate))
            if d.node["linear_before_reset"]:
                new = new_inputs(number) + reset * (new_bias if h is None else h @ r_new + new_bias)
            else:
                new = new_gate(number, h and reset * h)
            new = d.activate(1, new)
            return [new - update * new if h is None else new + update * (h - new)]

        return step


class LSTM(_Recurrent):
    """i, o, f, g = gates(x @ W + h @ R + c * P + B); c = f * c + i * g; h = o * tanh(c), unrolled up to 1024 steps"""

    gates, layers_per_step = 4, 12
    states = 2
    default_activations = ("Sigmoid", "Tanh", "Tanh")

    def generate(self) -> Iterator[Case]:
        yield from super().generate()
        yield self.case(None, (2, 2, 5), (2, 2, 5), weights(2, 15), direction="bidirectional")
        yield self.case(None, None, (1, 2, 5), input_forget=1)
        yield self.case(activations=["HardSigmoid", "LeakyRelu", "Tanh"], activation_alpha=[0.3, 0.1])

    def cell(self, d: _Direction) -> Step:
        gates, peepholes = [*map(d.gate, range(4))], np.split(d.parameter(7, 3 * d.hidden), 3)

        def step(number: int, h: State, c: State) -> list[Tensor]:
            def opened(gate: int, cell: State) -> Tensor:
                seen = cell if peepholes[gate].any() else None
                return d.activate(0, _plus(gates[gate](number, h), seen, lambda c: c * peepholes[gate]))

            enter = opened(0, c)
            added = enter * d.activate(1, gates[3](number, h))
            c = _plus(added, c, lambda c: (1 - enter if d.node["input_forget"] else opened(2, c)) * c)
            return [opened(1, c) * d.activations[2](c), c]

        return step
