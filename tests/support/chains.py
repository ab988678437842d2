"""Runs a result as an application would: through the printed NumPy lines, and part by part."""

import numpy as np
import onnx
from model_helpers import run


def by_name(proto, values):
    results = run(proto, **{value.name: values[value.name] for value in proto.graph.input})
    return dict(zip((value.name for value in proto.graph.output), results, strict=True))


def run_chain(report, feed):
    values, parts = dict(feed), report.split.parts if report.split else {}
    for part in filter(None, (parts.get("head"), report, parts.get("tail"))):
        onnx.checker.check_model(part.model, full_check=True)
        if part is report and report.dla_io:
            names = {"np": np, "inputs": values, "dla_inputs": {}, "outputs": {}}
            exec("\n".join(report.dla_io.input_code), names)
            names["dla_outputs"] = by_name(part.model, names["dla_inputs"])
            exec("\n".join(report.dla_io.output_code), names)
            values |= names["outputs"]
        else:
            values |= by_name(part.model, values)
    return values


def assert_chain_agrees(original, report, feed, atol=1e-4):
    got = run_chain(report, feed)
    for name, want in by_name(original, feed).items():
        np.testing.assert_allclose(got[name], want, atol=atol, strict=True)


def names(values):
    return [value.name for value in values]
