"""Write a small classifier, with random weights, made of the layers that keep everyday models off DLA.

python scripts/example.py example.onnx
"""

import argparse
import math

import numpy as np
import onnx

GRAPH = """
<ir_version: 8, opset_import: ["": 17], producer_name: "onnx-rewrite example">
example (float[1,3,64,64] image) => (float[1,10] logits)
<int64[5] split = {1,2,16,32,32}, int64[4] merged = {1,32,32,32}>
{
    [stem]          a = Conv<strides=[2,2], pads=[1,1,1,1]>(image, w_stem)
    [stem_act]      b = HardSwish(a)
    [depthwise]     c = Conv<group=32, pads=[1,1,1,1]>(b, w_depthwise)
    [squeeze]       d = GlobalAveragePool(c)
    [excite]        e = Conv(d, w_excite)
    [gate]          f = HardSigmoid(e)
    [gated]         g = Mul(c, f)
    [shuffle_split] h = Reshape(g, split)
    [shuffle]       i = Transpose<perm=[0,2,1,3,4]>(h)
    [shuffle_merge] j = Reshape(i, merged)
    [down]          k = Conv<strides=[2,2], pads=[1,1,1,1]>(j, w_down)
    [down_act]      l = HardSwish(k)
    [mix]           m = Conv<pads=[1,1,1,1]>(l, w_mix)
    [pool]          n = ReduceMean<axes=[2,3], keepdims=0>(m)
    [classifier]    logits = Gemm<transB=1>(n, w_classifier)
}
"""
WEIGHTS = {
    "w_stem": (32, 3, 3, 3),
    "w_depthwise": (32, 1, 3, 3),
    "w_excite": (32, 32, 1, 1),
    "w_down": (64, 32, 3, 3),
    "w_mix": (64, 64, 3, 3),
    "w_classifier": (10, 64),
}


def example() -> onnx.ModelProto:
    model = onnx.parser.parse_model(GRAPH)
    random = np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        values = random.standard_normal(shape) * math.sqrt(2 / math.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write the example model.")
    parser.add_argument("path", nargs="?", default="example.onnx")
    onnx.save(example(), parser.parse_args().path)
