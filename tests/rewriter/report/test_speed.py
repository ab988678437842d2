"""What the reports say about the estimated time."""

from dataclasses import replace

import pytest
from example import example

from rewriter import rewrite
from rewriter.report import speed


@pytest.fixture(scope="module")
def report():
    return rewrite(example(), verify=False)


def test_the_summary_gives_the_figure_that_max_ms_limits(report):
    assert speed.summary(report).startswith(f"Estimated {report.after.ms.fp16:.2g} ms (")


def test_a_scale_layer_beside_an_unchanged_node_is_listed_as_added(report):
    rewritten = {item.node for item in report.rewrites}
    conv = next(layer for layer in report.after.nodes if layer.ms and (layer.origin or layer.name) not in rewritten)
    scale = replace(conv, name=f"{conv.name}/Scale", op="BatchNormalization", origin=conv.origin or conv.name)
    with_scale = replace(report, after=replace(report.after, nodes=(*report.after.nodes, scale)))
    (added,) = set(speed.expenses(with_scale)) - set(speed.expenses(report))
    assert (added.kind, added.nodes, added.ms) == ("Added Scale layers", 1, conv.ms.fp16)
