"""Recurrent layers, in the one layout and with the gates that the parser reads."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from operators.base import ABSENT, Builder, Case, Node, Tensor, require, weights
from operators.base.case import CaseInput
from operators.tensorrt import ForParser

_RECURRENT = ("LSTM", "GRU", "RNN")
_STATES = (5, 6)  # the operands initial_h and initial_c
_LENGTHS = 4
_TAKES_BETA = ("Affine", "HardSigmoid", "ScaledTanh")
_TAKES_ALPHA = (*_TAKES_BETA, "Elu", "LeakyRelu", "ThresholdedRelu")


def _again(node: Node, b: Builder, inputs: Sequence[Tensor], **changes: Any) -> list[Tensor]:
    return b.ops(node.op, *inputs, outputs=max(len(node.outputs), 1), **(node.attrs | changes))


class StepsFirst(ForParser):
    """Transposes around layout=0"""

    ops = _RECURRENT

    def matches(self, node: Node) -> bool:
        return super().matches(node) and bool(node.get("layout"))

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 5, 4), weights(1, 12, 4), weights(1, 12, 3)], hidden_size=3, layout=1).giving(2)
        yield Case([(2, 5, 4), weights(1, 9, 4), weights(1, 9, 3)], hidden_size=3, layout=1).of("GRU").giving(2)

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor]:
        swapped = [index in (0, *_STATES) and x is not ABSENT for index, x in enumerate(node.inputs)]
        inputs = [b.transpose(x, [1, 0, 2]) if swap else x for x, swap in zip(node.inputs, swapped, strict=True)]
        y, *states = _again(node, b, inputs, layout=None)
        return b.transpose(y, [2, 0, 1, 3]), *(b.transpose(state, [1, 0, 2]) for state in states)


class UncoupledGates(ForParser):
    """A forget gate with the input gate's weights negated, since 1 - sigmoid(z) = sigmoid(-z)"""

    ops = ("LSTM",)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and bool(node.get("input_forget"))

    def generate(self) -> Iterator[Case]:
        operands: list[CaseInput] = [
            (5, 2, 4),
            weights(1, 12, 4),
            weights(1, 12, 3),
            weights(1, 24),
            None,
            None,
            None,
            weights(1, 9),
        ]
        yield Case(operands, hidden_size=3, input_forget=1).giving(3)
        yield Case(operands, hidden_size=3, input_forget=1, activations=["Tanh"] * 3).declined("Sigmoid")

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor]:
        require(set((node.get("activations") or ["Sigmoid"])[::3]) == {"Sigmoid"}, "its gates do not use Sigmoid")
        inputs, hidden = list(node.inputs), node.inputs[2].length(2)
        for index in 1, 2, 3, 7:
            if x := node.optional(index):
                rows = np.arange(x.length(1))
                is_forget = rows // hidden % 4 == 2  # the gates come as input, output, forget, cell
                signs = np.where(is_forget, -1, 1).reshape(-1, *[1] * (x.rank - 2))
                inputs[index] = b.take(x, rows - 2 * hidden * is_forget, 1) * signs
        return _again(node, b, inputs, input_forget=None)


class TwoDirections(ForParser):
    """A forward and a reverse layer, then Concat"""

    ops = _RECURRENT

    def matches(self, node: Node) -> bool:
        return super().matches(node) and node["direction"] == "bidirectional" and "activations" in node.attrs

    def generate(self) -> Iterator[Case]:
        both = {"hidden_size": 3, "direction": "bidirectional"}
        gru: list[CaseInput] = [(5, 2, 4), weights(2, 9, 4), weights(2, 9, 3), weights(2, 18), None, (2, 2, 3)]
        rnn: list[CaseInput] = [(5, 2, 4), weights(2, 3, 4), weights(2, 3, 3)]
        yield Case(rnn, **both, activations=["Tanh", "Relu"]).of("RNN").giving(2)
        leaky = {"activations": ["Sigmoid", "Tanh", "Sigmoid", "LeakyRelu"], "activation_alpha": [0.3]}
        yield Case(gru, **both, **leaky).of("GRU").giving(2)

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor]:
        names = node["activations"]
        first = names[: len(names) // 2]
        cuts = {
            "activations": len(first),
            "activation_alpha": sum(name in _TAKES_ALPHA for name in first),
            "activation_beta": sum(name in _TAKES_BETA for name in first),
        }
        halves = []
        for side, direction in enumerate(("forward", "reverse")):
            shared = [index in (0, _LENGTHS) or x is ABSENT for index, x in enumerate(node.inputs)]
            inputs = [
                x if whole else b.slice(x, 0, side, side + 1) for x, whole in zip(node.inputs, shared, strict=True)
            ]
            own = {
                key: node.attrs.get(key, [])[slice(cut, None) if side else slice(cut)] or None
                for key, cut in cuts.items()
            }
            halves.append(_again(node, b, inputs, direction=direction, **own))
        return [b.concat(pair, 0 if index else 1) for index, pair in enumerate(zip(*halves, strict=True))]
