"""What each release of TensorRT's ONNX parser knows: opsets, types and operators."""

from onnx import TensorProto

from rewriter.targets.version import Version

OLDEST = Version(8, 5)
NEVER = Version(10_000)

# The opsets that a release takes. Between the documented ranges of 10.1 and 11.1, an opset counts as taken
# from the first release that imports one of its operators.
OPSETS = {
    OLDEST: range(7, 18),
    Version(10): range(9, 21),
    Version(10, 9): range(9, 22),
    Version(10, 14): range(9, 24),
    Version(10, 15): range(9, 25),
}

FUNCTIONS_SINCE = Version(10)
HIGHEST_RANK = 8
ANY_SHAPE_TENSOR_SINCE = Version(10)  # before it, shapes cannot come from large tensors
INT64_SINCE = Version(10)  # before it, INT64 is narrowed to INT32

TYPES_SINCE: dict[int, Version] = {
    **dict.fromkeys((TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BOOL), OLDEST),
    **dict.fromkeys((TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32, TensorProto.INT64), OLDEST),
    **dict.fromkeys((TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN, TensorProto.INT4), Version(10)),
    TensorProto.FLOAT4E2M1: Version(10, 8),
}
# Xavier and Orin have none of these, on DLA or on the GPU.
NOT_ON_THE_BOARDS: dict[int, str] = {
    **{kind: "FP8" for name, kind in TensorProto.DataType.items() if name.startswith("FLOAT8")},
    TensorProto.FLOAT4E2M1: "FP4",
}
QUANTIZED_TYPES = (TensorProto.INT8, TensorProto.INT4, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT4E2M1)

_NEW_OPERATORS = {
    OLDEST: """
        Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil Celu Clip
        Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace DequantizeLinear Div Dropout
        Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor Gather GatherElements GatherND Gemm GlobalAveragePool
        GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample GRU HardSigmoid HardSwish Identity If ImageScaler
        InstanceNormalization IsNaN LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpNormalization LpPool LRN LSTM
        MatMul Max MaxPool Mean MeanVarianceNormalization Min Mod Mul Neg NonMaxSuppression NonZero Not OneHot Or Pad
        ParametricSoftplus Pow PRelu QuantizeLinear RandomNormal RandomNormalLike RandomUniform RandomUniformLike
        Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
        ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence RNN RoiAlign Round ScaledTanh Scan Scatter
        ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign
        SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample
        Where Xor
    """,
    Version(8, 6): "GroupNormalization IsInf LayerNormalization",
    Version(10): "CastLike Gelu Hardmax Mish",
    Version(10, 1): "DeformConv",
    Version(10, 4): "BlackmanWindow HammingWindow HannWindow",
    Version(10, 5): "STFT",
    Version(10, 14): "Attention",
    Version(10, 15): "RMSNormalization RotaryEmbedding TensorScatter",
    Version(11): "Swish",
}
OPERATORS_SINCE = {op: version for version, ops in _NEW_OPERATORS.items() for op in ops.split()}

REDUCTIONS = tuple(op for op in OPERATORS_SINCE if op.startswith("Reduce"))

# Operands that must be constants, each with the first release that no longer requires it.
CONSTANT_OPERANDS: dict[str, dict[str, Version]] = {
    **{op: {"axes": NEVER} for op in (*REDUCTIONS, "Squeeze", "Unsqueeze")},
    "CumSum": {"axis": NEVER},
    "Dropout": {"training_mode": NEVER},
    "InstanceNormalization": {"scale": Version(10), "B": Version(10)},
    "OneHot": {"depth": NEVER},
    "Pad": {"axes": Version(10, 4)},
    "Slice": {"axes": Version(10, 3)},
    "STFT": {"frame_step": NEVER, "window": NEVER},
    "TopK": {"K": Version(8, 6)},
}

# The domains of ONNX and of ONNX Runtime. An operator of any other is taken to be meant for a plugin.
STANDARD_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training")
RUNTIME_DOMAINS = ("com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc")
RUNTIME_OPERATORS = ("SimplifiedLayerNormalization",)  # ONNX Runtime's, though in the standard domain

_ON_THE_HOST = "do this step on the host, before or after the engine"
_AS_QDQ = "quantize in the QDQ format, symmetrically, or start from the float model"
_CALIBRATE = "--int8 with --load-inputs makes a float layer of it, and calibrates that"
REMEDIES = {
    **dict.fromkeys(("StringConcat", "StringNormalizer", "StringSplit", "RegexFullMatch"), _ON_THE_HOST),
    **dict.fromkeys(("TfIdfVectorizer", "ImageDecoder", "Unique", "ZipMap"), _ON_THE_HOST),
    **dict.fromkeys(("Bernoulli", "Multinomial"), "draw the random numbers on the host and feed them as an input"),
    **dict.fromkeys(("BeamSearch", "GreedySearch", "Sampling"), "export one decoding step and loop on the host"),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), _AS_QDQ),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "DynamicQuantizeLSTM"), _CALIBRATE),
    "MaxRoiPool": "export it as RoiAlign, or write a plugin",
    "MelWeightMatrix": "make its inputs constants, so that it folds",
}
