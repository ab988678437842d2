import numpy as np
import pytest
from helpers import model
from model_helpers import graph_of

from operators.base import floats, ints
from rewriter.errors import InputError
from rewriter.job import Job
from rewriter.targets.select import buildable, select_target


def verdict(inputs, node, target="dla-orin", version=None, **constants):
    graph = graph_of(model(f"({inputs}) => (y) {{ y = {node} }}", **constants))
    return select_target(target, version).verdicts(graph)[graph.nodes[-1]]


X = "float[1,4,16,16] x"
# Inputs, node, constants, and the tier or a part of the reason.
CASES = [
    ("float[1,8192,1,1] x", "Relu(x)", {}, "A"),
    ("float[1,8193,1,1] x", "Relu(x)", {}, "axis length 8193 is above 8192"),
    ("float[4097,1,1,1] x", "Relu(x)", {}, "batch 4097 is above 4096"),
    ("float[1,16,8192,8192] x", "Relu(x)", {}, "tensor size in bytes 2147483648 is above"),
    ("float[1,4,4] x", "Relu(x)", {}, "needs rank 4, not 3"),
    ("int32[1,4,4,4] x", "Add(x, x)", {}, "type int32"),
    (X, "Exp(x)", {}, "no such layer"),
    (X, "Conv<strides=[8,8], pads=[2,2,2,2]>(x, w)", {"w": (4, 4, 3, 3)}, "A"),
    (X, "Conv<strides=[9,1]>(x, w)", {"w": (4, 4, 3, 3)}, "stride 9 is above 8"),
    (X, "Conv<pads=[0,1,0,0]>(x, w)", {"w": (4, 4, 3, 1)}, "padding 1 is not below the kernel size 1"),
    (X, 'Conv<auto_pad="SAME_UPPER", dilations=[3,3]>(x, w)', {"w": (4, 4, 3, 3)}, "padding 3 is not below"),
    ("float[1,1,40,40] x", "Conv(x, w)", {"w": (1, 1, 33, 1)}, "kernel 33 is above 32"),
    ("float[1,512,8,160] x", "Conv<pads=[1,1,1,1]>(x, w)", {"w": (1, 512, 3, 3)}, "needs 17 banks"),
    ("float[1,768,8,298] x", "Conv(x, w)", {"w": (1, 768, 1, 1)}, "A"),
    ("float[1,768,8,299] x", "Conv(x, w)", {"w": (1, 768, 1, 1)}, "needs 16 banks"),
    (f"{X}, float[1,4,1,1] w", "Conv<kernel_shape=[1,1]>(x, w)", {}, "computed at run time"),
    (X, "ConvTranspose<strides=[2,2]>(x, w)", {"w": (4, 4, 2, 2)}, "A"),
    (X, "ConvTranspose<pads=[1,1,1,1]>(x, w)", {"w": (4, 4, 3, 3)}, "padding"),
    (X, "ConvTranspose<group=4>(x, w)", {"w": (4, 1, 3, 3)}, "group count 4 is above 1"),
    (X, "ConvTranspose<strides=[23,23]>(x, w)", {"w": (4, 1, 23, 23)}, "both axes 23 is above 22"),
    (X, "MaxPool<kernel_shape=[13,13]>(x)", {}, "window 13 is above 8"),
    (X, "MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)", {}, "A"),
    (X, "MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)", {}, "ceil_mode"),
    (X, "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", {}, "B"),
    (f"{X}, float[1,4,1,1] z", "Mul(x, z)", {}, "B"),
    (f"{X}, float[1,1,1,1] z", "Mul(x, z)", {}, "C"),
    (f"{X}, float[1,1,16,16] z", "Mul(x, z)", {}, "broadcasts from (1, 1, 16, 16)"),
    ("float[2,4,4,4] x, float[1,4,4,4] z", "Add(x, z)", {}, "batches of 1 and 2"),
    ("float[2,4,4,4] x", "Add(x, c)", {"c": (4, 1, 1)}, "C"),
    (X, "Add(x, c)", {"c": (16,)}, "broadcasts from (1, 1, 1, 16)"),
    (X, "Concat<axis=-3>(x, x)", {}, "A"),
    (X, "Concat<axis=2>(x, x)", {}, "axis 2 is not the channel axis"),
    (X, "Concat<axis=1>(x)", {}, "single operand"),
    (X, "Clip(x, a, b)", {"a": np.float32(0), "b": np.float32(6)}, "B"),
    (X, "Clip(x, a, b)", {"a": np.float32(0), "b": np.float32(0.5)}, "bounds 0 and 0.5"),
    (X, "Clip(x, a)", {"a": np.float32(0)}, "bounds 0 and inf"),
    (X, "Slice(x, a, b, c)", {"a": np.int32([0]), "b": np.int32([2]), "c": np.int32([1])}, "A"),
    (X, "Slice(x, a, b, c)", {"a": ints(0), "b": ints(2), "c": ints(1)}, "not INT32"),
    (X, "Slice(x, a, b, c, b)", {"a": ints(0), "b": ints(2), "c": ints(1)}, "step 2 is not 1"),
    (X, "Transpose<perm=[0,1,3,2]>(x)", {}, "C"),
    ("float[1,1,4,4] x", "Transpose<perm=[1,0,2,3]>(x)", {}, "moves the batch"),
    ("float[1,8192,1,1] x", "Softmax<axis=1>(x)", {}, "A"),
    ("float[1,1025,2,1] x", "Softmax<axis=1>(x)", {}, "axis length 1025 is above 1024"),
    (X, "Softmax(x)", {}, "C"),
    (X, "Resize(x, , s)", {"s": floats(1, 1, 32, 2)}, "A"),
    (X, "Resize(x, , s)", {"s": floats(1, 1, 1.5, 2)}, "scale 1.5 is not a whole number"),
    (X, 'Resize<mode="linear">(x, , s)', {"s": floats(1, 1, 5, 5)}, "scale 5 is above 4"),
    (X, "Resize(x, , , s)", {"s": ints(1, 4, 32, 32)}, "`sizes`"),
    (X, "ReduceMax<axes=[1]>(x)", {}, "C"),
    (X, "ReduceMax(x)", {}, "batch axis"),
    (X, "LRN<size=4>(x)", {}, "window 4"),
]


@pytest.mark.parametrize(("inputs", "node", "constants", "expected"), CASES)
def test_orin(inputs, node, constants, expected):
    found = verdict(inputs, node, **constants)
    if expected in "ABC":
        assert (found.status, found.tier) == ("taken", expected)
    else:
        assert found.status == "refused"
        assert expected in found.reason


@pytest.mark.parametrize(
    "node",
    ["Softmax<axis=1>(x)", "Mul(x, z)", "AveragePool<kernel_shape=[2,2]>(x)"],
)
def test_xavier_takes_less(node):
    inputs = f"{X}, float[1,4,1,1] z"
    assert verdict(inputs, node).taken
    assert not verdict(inputs, node, "dla-xavier").taken


@pytest.mark.parametrize(("version", "taken"), [("8.5", False), ("8.6", False), ("8.6.12", True), ("10.3", True)])
def test_reduce_max_by_version(version, taken):
    assert verdict(X, "GlobalMaxPool(x)", version=version).taken == taken


@pytest.mark.parametrize(("version", "taken"), [("8.5", False), ("8.6", False), ("10.3", True)])
def test_reshape_beside_concat_by_version(version, taken):
    graph = graph_of(model(f"({X}) => (y) {{ a = Concat<axis=1>(x, x)  y = Reshape(a, s) }}", s=ints(1, 2, 64, 16)))
    assert select_target("dla-orin", version).verdicts(graph)[graph.nodes[-1]].taken == taken


def test_a_file_before_opset_13_has_its_softmax_on_the_gpu():
    node = graph_of(model(f"({X}) => (y) {{ y = Softmax<axis=3>(x) }}", opset=11)).nodes[0]
    target = select_target("dla-orin")
    assert target.verdict(node).taken
    assert "before opset 13" in target.for_file(11).verdict(node).reason


def test_what_the_gpu_cannot_take_either_has_the_parsers_verdict():
    graph = graph_of(model(f"({X}) => (float[1] y) {{ y = own.Thing(x) }}", domains=["own"]))
    assert select_target("dla-orin").verdicts(graph)[graph.nodes[0]].status == "unknown"


def test_default_versions():
    assert [str(select_target(name).version) for name in ("dla-orin", "dla-xavier")] == ["10.3", "8.5"]


def test_later_versions_use_the_rules_of_10_7_and_say_so():
    target = select_target("dla-orin", jetpack="7.2.2")
    assert target.limits == select_target("dla-orin", "10.7").limits
    assert "rules of 10.7" in target.notices[0]


@pytest.mark.parametrize(
    "board",
    [{"trt_version": version} for version in ("10.8", "10.16.2", "11", "11.3", "11.5")]
    + [{"jetpack": "7.2"}, {"jetpack": "7.2.1"}],
    ids=str,
)
def test_releases_without_dla(board):
    with pytest.raises(InputError, match="has no DLA"):
        buildable(Job.of(board))
    assert not buildable(Job.of(board | {"target": "tensorrt"})).fp16


def test_tensorrt_11_has_dla_only_on_agx_orin():
    assert buildable(Job.of({"jetpack": "7.2.2", "module": "AGX Orin 50W"})).fp16
    assert not buildable(Job.of({"trt_version": "10.7", "module": "orin-nx"})).fp16
    with pytest.raises(InputError, match="only on AGX Orin"):
        buildable(Job.of({"jetpack": "7.2.2", "module": "orin-nx"}))
