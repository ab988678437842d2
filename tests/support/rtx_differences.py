"""Where TensorRT-RTX differs from TensorRT's documentation. The documentation wins."""

from rewriter.frontend.protos import all_nodes

# The table takes these, and RTX does not: operators, and a part of the parser's error.
RTX_REFUSES = (
    ("DeformConv", "Plugin not found"),  # RTX ships none of TensorRT's plugins
    ("NonZero RoiAlign", "plugin registry"),
    ("ScatterElements", "Unsupported reduction type"),
)

# RTX parses these, and its builder has no kernel for them.
RTX_CANNOT_BUILD = (
    ("ConvTranspose", "Strided & Dilated Deconv"),
    ("NonMaxSuppression", "has no runners"),
)

# RTX parses these, and the table refuses them: operators, and a part of our reason.
RTX_PARSES = (
    # Parsed, but not as the standard means them.
    ("Trilu", "`upper` is not given"),
    ("GRU LSTM RNN", "layout=1"),
    ("Attention", "window_size"),
    ("HammingWindow MeanVarianceNormalization", "stops at opset"),
    ("TopK", "rounded to float32"),
    # Parsed, but not built.
    ("Cast CastLike", "the builder casts nothing"),
    ("Attention", "sure of a kernel only"),
    ("QuantizeLinear DequantizeLinear", "zero point must be a constant"),
    ("Loop", "depends on the step"),
    # More than TensorRT 11.1 documents.
    ("Attention", "`nonpad_kv_seqlen`"),
    ("Attention", "rank 4"),
    ("GridSample", "rank 5"),
    ("Add CastLike Clip Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul Sub", "exists only between"),
)


def is_rtx_alone(model, error):
    """Whether a build failed for something that only RTX lacks."""
    ops = {node.op_type for node in all_nodes(model.graph.node)}
    return any(text in error and ops & set(names.split()) for names, text in (*RTX_REFUSES, *RTX_CANNOT_BUILD))
