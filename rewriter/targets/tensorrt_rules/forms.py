"""The attributes, operands and ranks of other operators that the parser or the builder refuses."""

from onnx import TensorProto

from operators.ir import ABSENT, Node
from operators.ir.kinds import RECURRENT
from operators.tensorrt.low_ranks import LOWEST_RANKS, lacks_an_axis
from operators.tensorrt.selection import LARGEST_K
from operators.tensorrt.spelling import lacks_steps, slope_broadcasts
from rewriter.targets.tensorrt_rules.base import HALVES, MAKE_STATIC, Rules, shapes_differ
from rewriter.targets.version import Version

_FUSED_HEAD_SIZES = range(16, 257, 8)
_INFERENCE = "export the model in evaluation mode"

rule = Rules()


@rule("MaxPool", "LayerNormalization", "Attention")
def _extra_outputs(node: Node) -> object:
    return any(tensor is not ABSENT for tensor in node.outputs[1:]) and "only its first output is supported"


@rule("ScatterND")
def _scatter_nd_reduction(node: Node) -> object:
    return node.get("reduction", "none") != "none" and f"reduction={node['reduction']} is not supported"


@rule("ScatterND", since=Version(10), until=Version(10, 9))
def _stated_reduction(node: Node) -> object:
    return "reduction" in node.attrs and "`reduction` is refused, even as none"


@rule("Slice", until=Version(10, 9))
def _skipped_axes(node: Node) -> object:
    return any(x is ABSENT for x in node.inputs) and "an input is skipped with an empty name"


@rule("Slice")
def _leading_axes(node: Node) -> object:
    is_partial = node.inputs[1:] and not node.optional(3) and node.inputs[1].length(0) < node.inputs[0].rank
    return is_partial and "without `axes` it needs a start for every axis"


@rule("Slice", since=Version(10, 11))  # 10.10 still takes it, and TensorRT-RTX does not
def _unstated_steps(node: Node) -> object:
    is_fixed = node.inputs[0].is_static and all(x.is_constant for x in node.reads[1:])
    return is_fixed and lacks_steps(node) and "with constant INT32 bounds it needs `steps`"


@rule("PRelu", remedy="give the slope an axis of length 1 for each axis after the channels")
def _slope_shape(node: Node) -> object:
    return not slope_broadcasts(node) and f"its slope {list(node.inputs[1].dims)} does not broadcast to its input"


@rule("Squeeze", remedy=MAKE_STATIC)
def _unstated_axes(node: Node) -> object:
    is_bare = "axes" not in node.attrs and not node.optional(1)
    return is_bare and node.inputs[0].rank and not node.inputs[0].is_static and "without `axes` it needs a static shape"


@rule("QuantizeLinear", "DequantizeLinear", until=Version(10))
def _missing_zero_point(node: Node) -> object:
    return not node.optional(2) and "the zero point must be given"


@rule("ScatterElements")
def _scatter_mean(node: Node) -> object:
    return node.get("reduction") == "mean" and "reduction=mean is not supported"


@rule("TopK")
def _top_k(node: Node) -> object:
    if not node.get("sorted", 1):
        return "sorted=0 is not supported"
    k = node["k"] if "k" in node.attrs else node["K"][0]
    return k > LARGEST_K and f"K {k} is above {LARGEST_K}"


@rule("Einsum", until=Version(10, 12))
def _einsum_forms(node: Node) -> object:
    if "..." in node["equation"]:
        return "an ellipsis is not supported"
    terms = node["equation"].replace(" ", "").partition("->")[0].split(",")
    if any(len(set(term)) < len(term) for term in terms):
        return "a diagonal is not supported"
    if len(terms) > 2:
        return f"{len(terms)} operands are more than 2"
    pairs = zip(terms, node.inputs, strict=True)
    sizes = {pair for term, tensor in pairs for pair in zip(term, tensor.shape or (), strict=False)}
    return any(size != 1 and (letter, 1) in sizes for letter, size in sizes) and "broadcasting is not supported"


@rule("Einsum")
def _capitals(node: Node) -> object:
    return node["equation"] != node["equation"].lower() and "capital letters are not supported"


@rule(*LOWEST_RANKS)
def _low_rank(node: Node) -> object:
    return lacks_an_axis(node) and f"rank {node.inputs[0].rank} is not supported"


@rule("Hardmax")
def _hardmax_rank(node: Node) -> object:
    return node.opset >= 13 and node.inputs[0].rank == 1 and "rank 1 is not supported"


@rule("Gemm")
def _gemm_rank(node: Node) -> object:
    return node.inputs[0].rank != 2 and f"rank {node.inputs[0].rank} is not 2"


@rule("EyeLike", remedy=MAKE_STATIC)
@rule("ReverseSequence", until=Version(8, 6), remedy=MAKE_STATIC)
def _dynamic_shape(node: Node) -> object:
    return not node.inputs[0].is_static and "its input's shape must be static"


@rule("Hardmax", remedy=MAKE_STATIC)
def _dynamic_axis(node: Node) -> object:
    shape = node.inputs[0].shape
    return shape and not isinstance(shape[node["axis"]], int) and "the length of its axis must be static"


@rule("InstanceNormalization", until=Version(10))
def _instance_rank(node: Node) -> object:
    return not 3 <= node.inputs[0].rank <= 5 and f"rank {node.inputs[0].rank} is outside 3 to 5"


@rule("Trilu", until=Version(8, 6))
def _trilu_rank(node: Node) -> object:
    return node.inputs[0].rank > 3 and f"rank {node.inputs[0].rank} is above 3"


@rule("BatchNormalization", "Dropout", remedy=_INFERENCE)
def _training(node: Node) -> object:
    return node.get("training_mode") and "training mode is not supported"


@rule("LSTM")
def _coupled_gates(node: Node) -> object:
    return node.get("input_forget") and "input_forget=1 is not supported"


@rule(*RECURRENT)
def _directions_differ(node: Node) -> object:
    lists = [node.get(name) or [] for name in ("activations", "activation_alpha", "activation_beta")]
    differ = any(items[: len(items) // 2] != items[len(items) // 2 :] for items in lists)
    return node["direction"] == "bidirectional" and differ and "the two directions' activations differ"


@rule("QuantizeLinear", "DequantizeLinear", remedy="quantize symmetrically, to INT8")
def _zero_point(node: Node) -> object:
    if node.op == "DequantizeLinear" and node.inputs[0].dtype == TensorProto.INT32:
        return "INT32 is not a quantized type"
    if (zero := node.optional(2)) and not zero.is_constant:
        return "the zero point must be a constant"
    return zero and zero.array.astype(float).any() and "the zero point is not 0"


@rule("Mod")
def _floored_floats(node: Node) -> object:
    return not node["fmod"] and node.inputs[0].numpy_dtype.kind not in "iu" and "floats need fmod=1"


@rule("STFT")
def _real_signal(node: Node) -> object:
    signal = node.inputs[0]
    is_complex = signal.rank == 3 and signal.length(2) == 2
    return (is_complex or signal.dtype != TensorProto.FLOAT) and "the signal must be real and FLOAT"


@rule("Attention")
def _attention_forms(node: Node) -> object:
    if any(tensor is not ABSENT for tensor in node.inputs[4:]):
        return "caches and `nonpad_kv_seqlen` are not supported"
    for name, plain in (
        ("softcap", 0),
        ("qk_matmul_output_mode", 0),
        ("left_window_size", -1),
        ("right_window_size", -1),
    ):
        if node.get(name, plain) != plain:
            return f"`{name}` is not supported"
    if node["is_causal"] and node.optional(3):
        return "it takes a mask or `is_causal`, not both"
    if shapes_differ(node.inputs[1], node.inputs[2]):
        return "keys and values must have one shape"
    return any(tensor.rank != 4 for tensor in node.reads) and "its inputs must have rank 4"


@rule("Attention")
def _fused_attention(node: Node) -> object:
    """The parser asks for a fused kernel, and the build fails without one. TensorRT may fuse the spelled-out form."""
    query, key = node.inputs[:2]
    if query is key:
        return "the builder crashes if the queries are the keys"
    if query.rank == 4 and query.shape and query.shape[2] == 1:
        return "it is sure of a kernel only for more than one query"
    is_fused = query.dtype in HALVES and query.length(-1) in _FUSED_HEAD_SIZES
    return not is_fused and "it is sure of a kernel only for 16-bit floats and head sizes of 16, 24, ... 256"


@rule("MatMul")
def _vector_by_batch(node: Node) -> object:
    return (
        node.inputs[0].rank == 1 and node.inputs[1].rank > 2 and "a vector times a batch of matrices is not supported"
    )


@rule("TensorScatter")
def _cache_layout(node: Node) -> object:
    fits = node["mode"] == "linear" and node.inputs[0].rank == 4 and node.axis() == 2
    return not fits and "it must write linearly along axis 2 of rank 4"


@rule("Constant")
def _constant_kind(node: Node) -> object:
    return {"sparse_value", "value_string", "value_strings"} & set(node.attrs) and "it is sparse, or holds strings"
