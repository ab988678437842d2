"""The cases of the operators that the sweep differentiates through the decompositions of other folders."""

from collections.abc import Iterator

import numpy as np

from operators.base import Case, Input, floats, ints, weights
from operators.gradient.rule import ForGradient

_SEQUENCES = """(float[2,3] x, int64 at) => (float[2,4] y) {
    parts = SplitToSequence<axis=1>(x)  one = SequenceAt(parts, at)  s = Sin(one)
    more = SequenceInsert(parts, s)  y = ConcatFromSequence<axis=1>(more) }"""


class DecomposedGradient(ForGradient):
    """For an operator without a rule, that of any exact decomposition of it"""

    def generate(self) -> Iterator[Case]:
        image, vector = (1, 2, 3, 4), (4,)
        yield Case([(2, 3, 4), vector, vector]).of("LayerNormalization")
        yield Case([image, (2,), (2,)]).of("InstanceNormalization")
        yield Case([(2, 4, 3), vector, vector], num_groups=2).of("GroupNormalization").at_opset(21)
        yield Case([(2, 4), vector]).of("RMSNormalization").at_opset(23)
        yield Case([image], axes=[2, 3]).of("MeanVarianceNormalization")
        training = Case([(3, 4), vector, vector, weights(4), floats(1, 2, 3, 4)], training_mode=1)
        yield training.of("BatchNormalization").giving(3)

        yield Case([(3, 2), (4, 3), vector], transA=1, transB=1, alpha=0.5, beta=-2.0).of("Gemm")
        yield from (Case([(2, 4)]).of(op) for op in ("Gelu", "Mish", "HardSwish", "Shrink", "Dropout"))
        yield Case([(2, 4)], approximate="tanh").of("Gelu")
        yield Case([image], kernel_shape=[2, 2]).of("LpPool")
        yield Case([(3, 4), Input((3,), np.int64, (0, 3))]).of("SoftmaxCrossEntropyLoss")
        yield Case.graph(_SEQUENCES, (2, 3), np.int64(-2))
        yield Case([image, floats(0, 0, 2, 2).reshape(1, 4), ints(0)]).of("RoiAlign").declined("RoiAlign has no")

        corners = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
        yield Case([image, None, floats(1, 1, 2, 1.5)]).of("Resize")
        yield Case([image, None, None, ints(1, 2, 5, 3)], mode="cubic").of("Resize")
        yield Case([image], mode="linear", scales=[1.0, 1.0, 2.0, 2.0]).of("Upsample").at_opset(7)
        yield Case([image, None, None, ints(1, 2, 5, 7)], **corners).of("Resize")
