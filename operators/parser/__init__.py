"""Decompositions for what TensorRT's ONNX parser refuses or misreads."""
