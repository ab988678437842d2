"""Tells an operator that is meant for a TensorRT plugin from one that an exporter failed to convert."""

from operators.ir import Node
from rewriter.targets.verdict import Verdict

_NEEDS_PLUGIN = Verdict(
    "unknown", "it needs a TensorRT plugin", "load its library when building, or give its formula with --operators"
)
_LEFT_BY_TENSORFLOW = Verdict(
    "unknown",
    "it is a TensorFlow operator that the exporter left unconverted",
    "convert again with a newer tf2onnx and --opset 17, or replace it in the TensorFlow model",
)
_LEFT_BY_PYTORCH = Verdict(
    "unknown",
    "it is a PyTorch operator that the exporter left unconverted",
    "export again at opset 17 or later without ATen fallback, or give its formula with --operators",
)

# What tf2onnx leaves in a model when it cannot convert an operator: its name, and often its type attributes.
_TENSORFLOW_DOMAINS = ("com.google.tensorflow", "ai.onnx.converters.tensorflow")
_TENSORFLOW_EXPORTERS = ("tf2onnx", "keras2onnx")
_TENSORFLOW_ATTRIBUTES = ("T", "Tidx", "Tindices", "Tshape", "Tin", "_output_shapes")
_TENSORFLOW_OPERATORS = (
    *("TensorList", "TensorArray", "TFL_", "StatefulPartitioned", "PartitionedCall", "FusedBatchNorm", "CropAndResize"),
    *("CombinedNonMaxSuppression", "NonMaxSuppressionV", "ResizeBilinear", "ResizeNearestNeighbor", "ResizeArea"),
    *("StridedSlice", "ExtractImagePatches", "ImageProjectiveTransform", "RFFT", "IRFFT", "ComplexAbs", "Bincount"),
    *("DenseBincount", "UnsortedSegment", "BroadcastTo", "SpaceToBatchND", "BatchToSpaceND", "Erfc", "Dilation2D"),
)  # name prefixes

# Where PyTorch's exporters put an operator that they cannot convert.
_PYTORCH_DOMAINS = ("aten", "prim", "prims", "quantized", "torchvision")
_PYTORCH_DOMAIN_PREFIXES = ("org.pytorch.", "pkg.torch", "pkg.onnxscript.torch_lib")


def unknown_operator(node: Node, exporter: str) -> Verdict:
    """Returns the verdict on an operator that ONNX does not define. `exporter` is the model's producer name."""
    if not node.domain and _is_marked_as_plugin(node):
        return _NEEDS_PLUGIN
    if _is_from_tensorflow(node, exporter):
        return _LEFT_BY_TENSORFLOW
    return _LEFT_BY_PYTORCH if _is_from_pytorch(node) else _NEEDS_PLUGIN


def _is_marked_as_plugin(node: Node) -> bool:
    return "plugin_version" in node.attrs or node.op.lower().endswith(("_trt", "plugin"))


def _is_from_tensorflow(node: Node, exporter: str) -> bool:
    if node.domain:
        return node.domain in _TENSORFLOW_DOMAINS
    is_marked = any(name in node.attrs for name in _TENSORFLOW_ATTRIBUTES)
    return is_marked or exporter in _TENSORFLOW_EXPORTERS or node.op.startswith(_TENSORFLOW_OPERATORS)


def _is_from_pytorch(node: Node) -> bool:
    """PyTorch leaves an operator in a domain of its own, or in none under ATen's name, which is in lower case."""
    if node.domain:
        return node.domain in _PYTORCH_DOMAINS or node.domain.startswith(_PYTORCH_DOMAIN_PREFIXES)
    return node.op in ("ATen", "PythonOp") or node.op.islower()
