"""Decompositions for what TensorRT's ONNX parser refuses or misreads."""

from collections.abc import Iterator

from operators.base import Case, Decomposition, Serves


class ForParser(Decomposition):
    """A decomposition that only TensorRT's parser needs."""

    serves = Serves.TENSORRT


def on(version: str, *cases: Case) -> Iterator[Case]:
    """The cases, for one release of TensorRT."""
    return (case.using(target="tensorrt", trt_version=version) for case in cases)
