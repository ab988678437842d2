"""What the TensorRT target changes, and what it leaves. Each operator's own cases cover its numbers."""

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import model

from rewriter import check, rewrite
from rewriter.errors import InputError
from rewriter.targets.version import Version


def rewritten(source, version, **options):
    report = rewrite(source, target="tensorrt", trt_version=version, **options)
    again = rewrite(report.model, target="tensorrt", trt_version=version, **options | {"verify": False})
    assert again.model == report.model
    return report


def ops(graph):
    inner = (op for node in graph.node for attribute in node.attribute for op in ops(attribute.g))
    return [*(node.op_type for node in graph.node), *inner]


def opset(proto):
    return next(entry.version for entry in proto.opset_import if not entry.domain)


def run(proto, **feed):
    return onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, feed)


def test_versions_are_read_as_people_write_them():
    assert [str(Version.parse(text)) for text in ("10", "8.6.12", "10.3.0.30")] == ["10.0", "8.6.12", "10.3"]
    assert Version.parse("10.16") > Version.parse("10.3")
    jetpacks = {"5.1.3": "8.5.2", "6.0": "8.6.2", "6.2.1": "10.3", "7.2": "10.16.2", "7.2.2": "11.4.1"}
    assert {jetpack: str(Version.of_jetpack(jetpack)) for jetpack in jetpacks} == jetpacks


@pytest.mark.parametrize(
    ("read", "text"), [(Version.parse, "ten"), (Version.parse, "8.2"), (Version.of_jetpack, "4.6")]
)
def test_a_version_without_rules_is_bad_input(read, text):
    with pytest.raises(InputError, match=text):
        read(text)


@pytest.mark.parametrize(
    ("body", "since", "before"),
    [
        ("y = LayerNormalization(x, w)", "8.6", "8.5"),
        ("y = Gelu(x)", "10.0", "8.6"),
        ('y = Einsum<equation="...i,i->...i">(x, w)', "10.12", "10.11"),
        ("y = RMSNormalization(x, w)", "10.15", "10.14"),
    ],
)
def test_only_the_releases_that_lack_a_node_get_it_rewritten(body, since, before):
    source = model(f"(float[N,4] x) => (float[N,4] y) {{ {body} }}", opset=23 if "RMS" in body else 20, w=(4,))
    (node,) = rewritten(source, since).model.graph.node
    assert node == source.graph.node[0]
    old = rewritten(source, before)
    assert (old.passed, old.left, [item.op for item in old.rewrites]) == (True, (), [node.op_type])
    assert old.model.graph.input == source.graph.input


@pytest.mark.parametrize(("version", "wanted", "ir"), [("8.5", 17, 8), ("10.3", 20, 9), ("11.1", 22, 10)])
def test_the_opset_comes_down_though_a_node_has_no_older_form(version, wanted, ir):
    source = model(
        "(float[N,7] x) => (float[N,4] y, float[N,3] z) { m = Mish(x) y, z = Split<axis=1, num_outputs=2>(m) }", 22
    )
    report = rewritten(source, version)
    assert (report.passed, report.left, opset(report.model), report.model.ir_version) == (True, (), wanted, ir)


def test_grid_sample_keeps_the_mode_names_that_the_parser_knows():
    text = (
        '(float[1,1,4,4] x, float[1,2,2,2] g) => (float[1,1,2,2] y) { s = GridSample<mode="cubic">(x, g) y = Gelu(s) }'
    )
    result = rewritten(model(text, 20), "10.3").model
    assert (opset(result), result.graph.node[0].attribute[0].s) == (19, b"bicubic")
    assert opset(rewritten(model(text, 20), "11.1").model) == 20


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs opset 29")
def test_an_attribute_newer_than_the_release_is_refused_and_noticed():
    source = model("(int64 n) => (float[N] y) { y = HammingWindow<alpha=0.6>(n) }", 29)
    assert not rewritten(source, "11.1", verify=False).left
    report = rewritten(source, "11.1", verify=False, skip=["HammingWindow"])
    assert "stops at opset 24" in report.left[0].reason
    assert "needs opset 29" in " ".join(report.notices)


def test_it_looks_inside_if_loop_and_scan():
    source = model(
        """(float[3,4] x, bool c, int64 n) => (float[3,4] y) {
            a = If(c) <then_branch = one () => (float[3,4] t) { t = Gelu(x) },
                       else_branch = other () => (float[3,4] e) { e = Neg(x) }>
            l = Loop(n, "", a) <body = step (int64 i, bool go, float[3,4] v) => (bool on, float[3,4] w) {
                on = Identity(go)
                w = Mish(v)
            }>
            y = Scan(l) <num_scan_inputs=1, body = row (float[4] r) => (float[4] s) { s = Hardmax(r) }>
        }""",
        opset=20,
    )
    result = rewritten(source, "8.5", verify=False).model
    assert {"If", "Loop", "Scan"} <= set(ops(result.graph))
    assert not {"Gelu", "Mish", "Hardmax"} & set(ops(result.graph))
    feed = {"x": np.random.default_rng(0).standard_normal((3, 4), np.float32), "c": np.array(True), "n": np.array(2)}
    np.testing.assert_allclose(run(result, **feed), run(source, **feed))


def test_a_refusal_inside_a_subgraph_is_reported_on_its_owner():
    source = model(
        """(float[4] x, bool c) => (float[N] y) {
            y = If(c) <then_branch = one () => (float[N] t) { t = Unique(x) },
                       else_branch = other () => (float[4] e) { e = Neg(x) }>
        }"""
    )
    (left,) = check(source, target="tensorrt").left
    assert "Unique inside it" in left.reason
    assert "host" in left.remedy


@pytest.mark.parametrize(("inner", "stays"), [("Tanh(a)", True), ("Det(a)", False)])
def test_a_function_stays_unless_its_body_needs_a_rewrite(inner, stays):
    source = model("(float[3,3] x) => (float y) { z = own.Block(x) y = ReduceSum<keepdims=0>(z) }", domains=["own"])
    text = f'<domain: "own", opset_import: ["": 17]> Block (a) => (c) {{ n = {inner} c = Neg(n) }}'
    source.functions.append(onnx.parser.parse_function(text))
    report = rewritten(source, "10.3")
    assert (report.passed, report.left, "Block" in ops(report.model.graph)) == (True, (), stays)


def test_a_plugin_passes_through_byte_for_byte():
    source = model(
        "(float[1,8,4] x) => (float[1,2,4] y) { g = Gelu(x) y = EfficientNMS_TRT<max_output_boxes=2>(g) }", 20
    )
    source.graph.node[1].attribute.append(onnx.helper.make_attribute("blob", b"\xff\x00\xfe"))
    report = rewritten(source, "8.5", verify=False)
    assert report.model.graph.node[-1].SerializeToString() == source.graph.node[1].SerializeToString()
    assert [left.reason for left in report.left] == ["it needs a TensorRT plugin"]


def test_what_lies_behind_a_plugin_takes_its_type_from_its_neighbours():
    text = """(float[1,8,4] x) => (int64[1,1,4] y) {
        p = Sampler_TRT(x)  g = Gelu(p)  n = LayerNormalization(g, w)  m = Mish(n)  y = ArgMax<axis=1>(m) }"""
    report = rewritten(model(text, 20, w=(4,)), "8.5", verify=False)
    assert [left.ops for left in report.left] == [{"Sampler_TRT": 1}]
    assert opset(report.model) == 17


def test_a_sequence_that_leaves_the_model_is_left_as_it_was():
    source = model("(float[4,2] x) => (seq(float[1,2]) y) { s = SplitToSequence(x) y = SequenceErase(s) }")
    report = rewritten(source, "10.3", verify=False)
    assert report.model.graph.node == source.graph.node
    assert report.left


def test_attention_stays_only_in_the_form_that_the_parser_builds():
    def result(width, settings="", t="float16"):
        text = f"""({t}[1,2,3,16] q, {t}[1,2,3,16] k, {t}[1,2,3,{width}] v, {t}[1,2,3,3] m)
            => ({t}[1,2,3,{width}] y) {{
            y = Attention{settings}(q, k, v, m)
        }}"""
        return ops(rewritten(model(text, 23), "11.1").model.graph)

    assert result(16) == ["Attention"]
    assert "Attention" not in result(4) + result(16, "<is_causal=1>") + result(16, t="float")


def test_uint8_stays_where_its_reader_needs_it():
    text = "(float[2,3] x) => (float[3,2] y) { u = Cast<to=2>(x) t = Transpose(u) y = own.Decode(t) }"
    source = model(text, domains=["own"])
    assert rewritten(source, "10.3", verify=False).model.graph.node == source.graph.node


def test_unread_statistics_do_not_cost_the_native_layer():
    source = model("(float[2,4] x) => (float[2,4] y) { y, mean, scale = LayerNormalization(x, w) }", w=(4,))
    (node,) = rewritten(source, "10.3").model.graph.node
    assert (node.op_type, node.output) == ("LayerNormalization", ["y"])


def test_skip_leaves_a_refused_node():
    source = model("(float[2,4] x) => (float[2,4] y) { y = LayerNormalization(x, w) }", w=(4,))
    (left,) = rewritten(source, "8.5", skip=["LayerNormalization"]).left
    assert "--skip" in left.declined


def test_narrowed_types_are_noticed():
    wide = model("(int64[2] x) => (int64[2] y) { y = Add(x, big) }", big=np.int64(2**40))
    assert ["INT64" in " ".join(rewritten(wide, version).notices) for version in ("8.6", "10.3")] == [True, False]
    assert "DOUBLE" in " ".join(rewritten(model("(double[2] x) => (double[2] y) { y = Neg(x) }"), "10.3").notices)


def test_a_dla_target_applies_the_rules_to_what_stays_on_the_gpu():
    report = rewrite(model("(float[1,4,3,3] x) => (float[1,4] y) { y = Det(x) }"))
    assert report.passed
    assert "Det" not in ops(report.model.graph)


@pytest.mark.parametrize("version", ["8.5", "10.3"])
def test_a_transformer_block_that_onnx_runtime_has_optimised(version, tmp_path):
    source = model(
        """(float[N,L,8] x) => (float[N,L,L] y) {
            h = MatMul(x, w)
            z = Add(h, bias)
            u = Div(z, root)  e = Erf(u)  p = Add(e, one)  m = Mul(z, p)  g = Mul(m, half)
            mean = ReduceMean<axes=[-1]>(g)  d = Sub(g, mean)  s = Pow(d, two)  v = ReduceMean<axes=[-1]>(s)
            ve = Add(v, tiny)  sd = Sqrt(ve)  n = Div(d, sd)  sc = Mul(n, bias)  q = Add(sc, bias)
            k = Transpose<perm=[0,2,1]>(q)
            y = MatMul(q, k)
        }""",
        opset=13,
        w=(8, 8),
        bias=(8,),
        **{name: np.float32(x) for name, x in {"root": 2**0.5, "one": 1, "half": 0.5, "two": 2, "tiny": 1e-5}.items()},
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(source.SerializeToString(), options, ["CPUExecutionProvider"])
    optimised = onnx.load(tmp_path / "optimised.onnx")
    assert {"BiasGelu", "FusedMatMul", "LayerNormalization"} <= set(ops(optimised.graph))

    result = rewritten(optimised, version).model
    onnx.checker.check_model(result, full_check=True)
    assert not any(node.domain for node in result.graph.node)
    for tokens in 3, 7:
        x = np.random.default_rng(tokens).standard_normal((2, tokens, 8), np.float32)
        np.testing.assert_allclose(run(result, x=x), run(source, x=x), rtol=1e-4, atol=1e-5)
