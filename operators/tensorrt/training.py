"""Steps of training that are plain arithmetic."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from operators.base import Builder, Case, Input, Node, Tensor, require
from operators.tensorrt import ForParser

_RATE = np.float32(0.1)
_POSITIVE = Input((2, 3), range=(0.1, 2))


class _Optimiser(ForParser):
    """Takes the rate, the step's number, then all the weights, all the gradients, and all of each kind of state."""

    domains = ("ai.onnx.preview.training",)
    states = 1

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor]:
        rate, step, *tensors = node.inputs
        count, results = len(tensors) // (2 + self.states), []
        for index in range(count):
            x, gradient, *states = tensors[index::count]
            gradient = gradient + x * node["norm_coefficient"]
            results.append(self.step(node, b, b.cast(rate, x.dtype), b.cast(step, x.dtype), x, gradient, *states))
        return [tensor for kind in zip(*results, strict=True) for tensor in kind]

    @abstractmethod
    def step(self, node: Node, b: Builder, rate: Tensor, t: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        """One new weight and its new states, from the weight, its gradient and its states."""


class Momentum(_Optimiser):
    """v = alpha v + beta g; x - rate v, or with Nesterov's step x - rate (g + alpha v)"""

    def generate(self) -> Iterator[Case]:
        settings = {"alpha": 0.9, "beta": 0.5, "norm_coefficient": 0.01}
        yield Case([_RATE, np.int64(0), *[(2, 3)] * 3], **settings, mode="standard").giving(2)
        yield Case([_RATE, Input((), np.int64, (1, 5)), *[(2, 3)] * 6], **settings, mode="nesterov").giving(4)

    def step(self, node: Node, b: Builder, rate: Tensor, t: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        x, g, v = tensors
        v = v * node["alpha"] + g * b.op("Where", b.op("Greater", t, 0), b.constant(node["beta"], x), 1)
        return x - rate * (g + v * node["alpha"] if node["mode"] == "nesterov" else v), v


class Adagrad(_Optimiser):
    """h = h + g g; x - rate / (1 + t decay) g / (sqrt(h) + epsilon)"""

    def generate(self) -> Iterator[Case]:
        settings = {"decay_factor": 0.1, "epsilon": 1e-3, "norm_coefficient": 0.01}
        yield Case([_RATE, np.int64(3), (2, 3), (2, 3), _POSITIVE], **settings).giving(2)

    def step(self, node: Node, b: Builder, rate: Tensor, t: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        x, g, h = tensors
        h = h + g * g
        return x - rate / (t * node["decay_factor"] + 1) * g / (b.op("Sqrt", h) + node["epsilon"]), h


class Adam(_Optimiser):
    """Running means v of g and h of g g; x - rate v / (sqrt(h) + epsilon), the rate corrected for their bias"""

    states = 2

    def generate(self) -> Iterator[Case]:
        # Past the first step, ONNX's interpreter answers in float64 whatever it was given.
        for step, kind in (0, np.float32), (4, np.float64):
            operands = [kind(0.1), np.int64(step), *[Input((2, 3), kind)] * 3, Input((2, 3), kind, (0.1, 2))]
            yield Case(operands, alpha=0.9, beta=0.8, norm_coefficient=0.01, norm_coefficient_post=0.1).giving(3)

    def step(self, node: Node, b: Builder, rate: Tensor, t: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        (x, g, v, h), alpha, beta = tensors, node["alpha"], node["beta"]
        v, h = v * alpha + g * (1 - alpha), h * beta + g * g * (1 - beta)
        first, second = (1 - b.op("Pow", b.constant(decay, x), b.op("Max", t, 1)) for decay in (alpha, beta))
        rate = b.op("Where", b.op("Greater", t, 0), rate * b.op("Sqrt", second) / first, rate)
        return (x - rate * v / (b.op("Sqrt", h) + node["epsilon"])) * (1 - node["norm_coefficient_post"]), v, h


class DropoutOfNothing(ForParser):
    """x, where the ratio is 0"""

    ops = ("Dropout",)

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 3), np.float32(0), np.array(True)]).giving(2)

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor]:
        require(node.get("ratio", 0.5) == 0, "it drops elements at random")
        return node.inputs[0], b.op("Expand", b.constant(True), b.op("Shape", node.inputs[0]))
