"""Small random graphs of the operators that go to DLA, with random shapes and changes of layout."""

import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper

LARGEST = 6000  # elements of one tensor


class Draft:
    """A graph under construction. Each step reads earlier tensors and adds one."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants, self.shapes, self.inputs = [], [], {}, []

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def choice(self, *options):
        return options[self.number(0, len(options) - 1)]

    def weights(self, *shape):
        return (self.rng.standard_normal(shape) / math.sqrt(math.prod(shape[1:]))).astype(np.float32)

    def input(self, shape):
        name = f"x{len(self.inputs)}"
        self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        self.shapes[name] = tuple(shape)
        return name

    def add(self, op, inputs, shape, **attrs):
        names = []
        for operand in inputs:
            if not isinstance(operand, str):
                self.constants.append(numpy_helper.from_array(np.asarray(operand), f"c{len(self.constants)}"))
                operand = self.constants[-1].name
            names.append(operand)
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], f"{op}_{len(self.nodes)}", **attrs))
        self.shapes[name] = tuple(int(size) for size in shape)
        return name

    def axis(self, shape):
        return self.number(0, len(shape) - 1)

    def like(self, shape):
        """An earlier tensor of this shape, or else a new input or a constant."""
        known = [name for name, own in self.shapes.items() if own == tuple(shape)]
        if known and self.rng.random() < 0.7:
            return self.choice(*known)
        return self.input(shape) if self.rng.random() < 0.5 else self.rng.standard_normal(shape).astype(np.float32)


def resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def activation(d, x, shape):
    return d.add(d.choice("Tanh", "Sigmoid", "Abs", "LeakyRelu", "Neg", "HardSwish", "Identity"), [x], shape)


def arithmetic(d, x, shape):
    narrow = [size if d.rng.random() < 0.6 else 1 for size in shape][d.choice(0, 0, d.axis(shape)) :]
    return d.add(d.choice("Add", "Sub", "Mul", "Max", "Min"), [x, d.like(narrow)][:: d.choice(1, -1)], shape)


def with_itself(d, x, shape):
    """Two views of one tensor meet, as a residual does with its branch."""
    y = d.choice(transpose, reshape, activation)(d, x, shape)
    return d.add(d.choice("Add", "Mul"), [x, d.add("Reshape", [y, list(shape)], shape)], shape)


def reshape(d, x, shape):
    new, rest = [], math.prod(shape)
    if d.rng.random() < 0.6:
        new, rest = [shape[0]], rest // shape[0]
    for _ in range(d.number(0, 3)):
        new.append(d.choice(*(size for size in range(1, 13) if rest % size == 0)))
        rest //= new[-1]
    return d.add("Reshape", [x, [*new, rest]], [*new, rest])


def transpose(d, x, shape):
    perm = d.rng.permutation(len(shape)).tolist()
    perm = perm if d.rng.random() < 0.3 else [0, *(axis for axis in perm if axis)]
    return d.add("Transpose", [x], [shape[axis] for axis in perm], perm=perm)


def slice_(d, x, shape):
    axis, step = d.axis(shape), d.choice(1, 1, 1, 2, 3, -1, -2)
    start = d.number(0, shape[axis] - 1)
    stop = d.number(start + 1, shape[axis] + 1) if step > 0 else -99999
    length = len(range(shape[axis])[start:stop:step])
    return d.add("Slice", [x, [start], [stop], [axis], [step]], resized(shape, axis, length))


def gather(d, x, shape):
    axis = d.axis(shape)
    indices = d.rng.integers(-shape[axis], shape[axis], d.choice((), (3,), (2, 2), (shape[axis],)))
    return d.add("Gather", [x, indices], (*shape[:axis], *indices.shape, *shape[axis + 1 :]), axis=axis)


def concat(d, x, shape):
    axis = d.axis(shape)
    lengths = [d.choice(shape[axis], 1, 3) for _ in range(d.number(1, 2))]
    parts = [d.like(resized(shape, axis, length)) for length in lengths]
    parts.insert(d.number(0, len(parts)), x)
    return d.add("Concat", parts, resized(shape, axis, shape[axis] + sum(lengths)), axis=axis)


def repeat(d, x, shape):
    if d.rng.random() < 0.5:
        wider = [d.number(1, 4) if size == 1 else size for size in shape]
        return d.add("Expand", [x, wider], wider)
    repeats = [d.choice(1, 1, 2, 3) for _ in shape]
    return d.add("Tile", [x, repeats], np.multiply(shape, repeats))


def pad(d, x, shape):
    mode = d.choice("constant", "reflect", "edge")
    pads = [d.choice(0, d.number(0, min(size - 1, 3) if mode == "reflect" else 3)) for size in shape * 2]
    pads[0] = pads[len(shape)] = 0
    filler = [np.float32(d.choice(0, 1.5))] if mode == "constant" else []
    return d.add("Pad", [x, pads, *filler], np.reshape(pads, (2, -1)).sum(0) + shape, mode=mode)


def reduce(d, x, shape):
    axes = sorted({d.axis(shape), d.axis(shape)})
    keep = len(axes) == len(shape) or d.choice(True, False)
    new = [1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes]
    return d.add(d.choice("ReduceMean", "ReduceMax", "ReduceMin"), [x], new, axes=axes, keepdims=int(keep))


def along_an_axis(d, x, shape):
    axis = d.axis(shape)
    if d.rng.random() < 0.3 and shape[axis] < 20:
        return d.add("CumSum", [x, np.int64(axis)], shape, reverse=d.number(0, 1))
    return d.add("Softmax", [x], shape, axis=axis)


def matmul(d, x, shape):
    outputs, batch = d.number(1, 6), d.choice((), shape[-3:-2])
    if len(shape) > 1 and d.rng.random() < 0.3:
        return d.add("MatMul", [d.weights(*batch, outputs, shape[-2]), x], resized(shape, len(shape) - 2, outputs))
    if len(shape) > 1 and d.rng.random() < 0.2:
        return d.add("MatMul", [x, d.like((*shape[:-2], shape[-1], outputs))], (*shape[:-1], outputs))
    return d.add("MatMul", [x, d.weights(*batch, outputs, shape[-1]).swapaxes(-1, -2)], (*shape[:-1], outputs))


def window(d, shape, dilated):
    """Attributes for a sliding layer, and the size of its output."""
    kernels, strides, dilations, pads, sizes = [], [], [], [[], []], []
    for size in shape[2:]:
        kernel, stride, dilation = (
            d.choice(1, 2, 3, 3, 9),
            d.choice(1, 1, 2, 3, 10),
            d.choice(1, 1, 3) if dilated else 1,
        )
        extent = (kernel - 1) * dilation + 1
        before, after = (d.number(0, extent + 1 if dilated else extent - 1) for _ in range(2))
        if size + before + after < extent:
            kernel, extent, before, after = 1, 1, 0, 0
        for items, item in zip(
            (kernels, strides, dilations, *pads), (kernel, stride, dilation, before, after), strict=True
        ):
            items.append(item)
        sizes.append((size + before + after - extent) // stride + 1)
    attrs = {"kernel_shape": kernels, "strides": strides, "pads": pads[0] + pads[1]}
    return attrs | ({"dilations": dilations} if dilated else {}), sizes


def conv(d, x, shape):
    groups = d.choice(*(count for count in (1, 1, 2, shape[1]) if shape[1] % count == 0))
    outputs = groups * d.choice(1, 1, 2, 3)
    attrs, sizes = window(d, shape, dilated=True)
    weights = d.weights(outputs, shape[1] // groups, *attrs["kernel_shape"])
    return d.add("Conv", [x, weights, d.weights(outputs)], (shape[0], outputs, *sizes), group=groups, **attrs)


def conv_transpose(d, x, shape):
    groups, count = d.choice(1, shape[1]), len(shape) - 2
    kernel, strides, dilations = (d.rng.integers(1, most + 1, count) for most in (4, 3, 2))
    extent = (kernel - 1) * dilations + 1
    pads, extra = d.rng.integers(0, (extent + 1) // 2, (2, count)), d.rng.integers(0, strides)
    sizes = (np.array(shape[2:]) - 1) * strides + extent - pads.sum(0) + extra
    attrs = {"strides": strides, "dilations": dilations, "pads": pads.ravel(), "output_padding": extra}
    inputs = [x, d.weights(shape[1], 2, *kernel), d.weights(2 * groups)]
    attrs = {name: value.tolist() for name, value in attrs.items()}
    return d.add("ConvTranspose", inputs, (shape[0], 2 * groups, *sizes), group=groups, **attrs)


def pool(d, x, shape):
    attrs, sizes = window(d, shape, dilated=False)
    if d.rng.random() < 0.5:
        return d.add("MaxPool", [x], (*shape[:2], *sizes), **attrs)
    return d.add("AveragePool", [x], (*shape[:2], *sizes), count_include_pad=d.number(0, 1), **attrs)


def resize(d, x, shape):
    sizes = [*shape[:2], *(d.choice(size, 2 * size, 5 * size, size + 3, (size + 1) // 2) for size in shape[2:])]
    rule = d.choice("half_pixel", "asymmetric", "align_corners")
    mode = d.choice("nearest", "linear")
    return d.add("Resize", [x, "", "", sizes], sizes, mode=mode, coordinate_transformation_mode=rule)


def blocks(d, x, shape):
    n, c, h, w = shape
    if c % 4 == 0:
        return d.add("DepthToSpace", [x], (n, c // 4, 2 * h, 2 * w), blocksize=2, mode=d.choice("DCR", "CRD"))
    return d.add("SpaceToDepth", [x], (n, 4 * c, h // 2, w // 2), blocksize=2) if h % 2 == w % 2 == 0 else x


ANY_RANK = (activation, arithmetic, with_itself, reshape, reshape, transpose, transpose, slice_, gather, concat)
ANY_RANK += (repeat, pad, reduce, along_an_axis, matmul)
BY_RANK = {3: (conv, conv, conv_transpose, pool), 4: (conv, conv, conv, conv_transpose, pool, resize, blocks)}


def offset(d, x, shape, noise):
    """Sensor counts, which FP16 holds exactly, far from 0."""
    mean, spread = d.choice((8192, 30), (1000, 3), (200, 2), (-30000, 500))
    centred = d.add("Sub", [x, np.float32(mean)], shape)
    return d.add("Div", [centred, np.float32(spread)], shape), np.float16(mean + spread * noise)


def tiny(d, x, shape, noise):
    return d.add("Mul", [x, np.float32(3000)], shape), noise / 3000


def guarded(d, x, shape, noise):
    """A depth map with holes."""
    seen, inverse = d.add("Greater", [x, np.float32(0)], shape), d.add(d.choice("Reciprocal", "Log"), [x], shape)
    del d.shapes[seen]  # no later layer can compute with a boolean
    return d.add("Where", [seen, inverse, np.float32(0)], shape), np.where(noise > -0.5, np.abs(noise) + 0.5, 0)


def wide(d, x, shape, noise):
    squashed = d.add(d.choice("Softsign", "Erf", "HardSigmoid"), [x], shape)
    return squashed, noise * 10.0 ** d.rng.uniform(-3, 3.5, shape)


def smooth(d, x, shape, noise):
    return d.add(d.choice("Softplus", "Elu", "HardSwish"), [x], shape), np.maximum(3 * noise, 0) * np.sign(noise[::-1])


def random_model(seed):
    return _grown(Draft(seed), lambda d, x, shape: d.add("Tanh", [x], shape))


def hard_model(seed):
    """A random graph behind a first step that is hard on FP16, with the first input that makes it so."""
    hard = {}

    def first_step(d, x, shape):
        y, values = (offset, tiny, guarded, wide, smooth)[seed % 5](d, x, shape, d.rng.standard_normal(shape))
        hard[x] = values.astype(np.float32)
        return y

    return _grown(Draft(seed), first_step), hard


def _grown(d, first_step):
    x = d.input([d.choice(1, 1, 2), *(d.choice(1, 2, 3, 4, 6, 8, 11) for _ in range(d.choice(1, 2, 3, 3, 3, 4)))])
    made = [x := first_step(d, x, d.shapes[x])]
    for _ in range(d.number(2, 9)):
        x = made[-1] if d.rng.random() < 0.85 else d.choice(*made)
        shape = d.shapes[x]
        y = d.choice(*ANY_RANK, *BY_RANK.get(len(shape), ()))(d, x, shape)
        if math.prod(d.shapes[y]) <= LARGEST and len(d.shapes[y]) in range(1, 7):
            made.append(y)
    results = dict.fromkeys([d.choice(made[-1], d.add("Tanh", made[-1:], d.shapes[made[-1]])), d.choice(*made)])
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, d.shapes[name]) for name in results]
    graph = helper.make_graph(d.nodes, "random", d.inputs, outputs, d.constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
