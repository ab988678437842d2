"""FP16's range and rounding."""

import numpy as np

from operators.ir.graph import Array

FP16_BYTES = 2
FP16_MAX = 65504.0
FP16_NORMAL = 2.0**-14  # below it, digits are lost
FP16_SMALLEST = 2.0**-24
FP16_ROUNDING = 2.0**-11  # the largest relative error of storing a normal value
FP16_WHOLE = 2048  # every whole number up to here is exact


def to_fp16(values: Array) -> Array:
    """As a device stores a constant: finite values saturate, so that a mask of -3e38 stays a number."""
    return np.where(np.isinf(values), values, np.clip(values, -FP16_MAX, FP16_MAX)).astype(np.float16)
