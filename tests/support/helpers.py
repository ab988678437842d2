"""Small models for tests."""

from pathlib import Path

import numpy as np
import onnx

from operators.base import weights
from operators.gradient.tape import TRAINING

ROOT = Path(__file__).parents[2]


def model(text, opset=17, domains=(), **constants):
    """A model from a graph in ONNX's text format. A keyword is an initializer: an array, or a random weight's shape."""
    imports = [onnx.helper.make_opsetid("", opset), *(onnx.helper.make_opsetid(domain, 1) for domain in domains)]
    version = max(8, onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True))
    built = onnx.helper.make_model(onnx.parser.parse_graph(f"main {text}"), opset_imports=imports, ir_version=version)
    for name, value in constants.items():
        array = weights(*value) if isinstance(value, tuple) else np.asarray(value)
        built.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for index, node in enumerate(built.graph.node):
        node.name = node.name or f"{node.op_type}_{index}"
    return built


def with_gradient(text, opset=17, domains=(), **constants):
    return model(text.replace("Gradient", f"{TRAINING}.Gradient"), opset, (TRAINING, *domains), **constants)
