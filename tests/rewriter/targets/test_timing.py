"""The time estimate, and what is chosen by it."""

from collections import Counter

import numpy as np
import pytest
from helpers import model

from rewriter import InputError, check, rewrite


def convs(count, size=64):
    body = "  ".join(f"c{k} = Conv<pads=[1,1,1,1]>(t{k}, w)  t{k + 1} = Relu(c{k})" for k in range(count))
    return model(f"(float[1,64,{size},{size}] t0) => (t{count}) {{ {body} }}", w=(64, 64, 3, 3))


def estimate(source, **options):
    return rewrite(source, verify=False, **options).after.ms


@pytest.mark.parametrize(
    ("x", "w", "attributes", "precision", "published"),
    [
        ("1,64,56,56", (64, 64, 3, 3), "<pads=[1,1,1,1]>", "fp16", 0.477 - 0.086),  # less the trip from the GPU
        ("1,32,112,112", (32, 1, 3, 3), "<pads=[1,1,1,1], group=32>", "fp16", 0.615 - 0.112),
        ("1,3,224,224", (64, 3, 3, 3), "<pads=[1,1,1,1]>", "int8", 0.449 - 0.279),
    ],
)
def test_published_times_of_single_layers_are_within_the_range(x, w, attributes, precision, published):
    ms = estimate(model(f"(float[{x}] x) => (y) {{ y = Conv{attributes}(x, w) }}", w=w))
    assert getattr(ms.low, precision) < published < getattr(ms.high, precision)


def test_a_split_into_many_small_parts_costs_what_a_board_measured():
    parts = ", ".join(f"p{k}" for k in range(256))
    ms = check(model(f"(float[1,512,1,1] x) => ({parts}) {{ {parts} = Split<axis=1>(x) }}")).before.ms
    assert ms.fp16 - sum(ms.loadables) == pytest.approx(256 * 0.0017, rel=0.05)


def test_layers_fuse_into_passes_whose_times_add_up():
    after = rewrite(convs(4), verify=False).after
    assert after.ms.passes == 4 and after.ms.fp16 > 10 * after.ms.int8
    assert sum(layer.ms.fp16 for layer in after.nodes if layer.ms) + sum(after.ms.loadables) == pytest.approx(
        after.ms.fp16
    )


def test_the_clock_comes_from_the_module_or_is_given():
    slow = estimate(convs(4), module="Orin NX")
    assert slow == estimate(convs(4), dla_clock=614.4) and slow.fp16 > 2 * estimate(convs(4)).fp16


def test_what_stays_in_fp16_costs_as_much_in_int8():
    ms = estimate(model("(float[1,64,32,32] x) => (y) { y = Softplus(x) }"))
    assert ms.int8 == ms.fp16


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"module": "nano"}, "orin-nx"),
        ({"module": "agx-xavier"}, "--target dla-xavier"),
        ({"module": "orin-nx", "dla_clock": 600}, "only one"),
        ({"max_ms": float("nan")}, "above 0"),
        ({"max_loadables": 0}, "above 0"),
        ({"max_ms": 1, "target": "tensorrt"}, "is for DLA"),
    ],
)
def test_bad_options_are_named(options, said):
    with pytest.raises(InputError, match=said):
        check(convs(1), **options)


@pytest.mark.parametrize(("part", "kept"), [(0.55, 4), (0.3, 2), (0.01, 0), (1, 8)])
def test_a_time_budget_keeps_what_fits_in_one_piece(part, kept):
    budget = part * estimate(convs(8)).fp16
    report = rewrite(convs(8), max_ms=budget)
    assert report.after.ms.fp16 <= budget and report.after.loadables == bool(kept)
    assert sum(layer.op == "Conv" and layer.device == "dla" for layer in report.after.nodes) == kept
    assert report.trtexec.count(":GPU") == report.after.gpu_layers


def test_what_a_time_budget_leaves_out_keeps_its_form():
    text = "(float[1,64,64,64] x) => (y) { c = Conv<pads=[1,1,1,1]>(x, w)  r = Resize(c, , s)  y = Softplus(r) }"
    source = model(text, w=(64, 64, 3, 3), s=np.float32([1, 1, 4, 4]))
    report = rewrite(source, max_ms=1.5, verify=False)
    assert "Softplus" in [node.op_type for node in report.model.graph.node] and report.after.dla_share > 0.9


def test_small_loadables_are_named_with_the_option_that_drops_them():
    text = "(float[1,16,32,32] x) => (y) { a = Conv(x, small)  b = Tan(a)  y = Conv<pads=[4,4,4,4]>(b, large) }"
    source = model(text, small=(16, 16, 1, 1), large=(16, 16, 9, 9))
    assert "--max-loadables 1 gives" in " ".join(check(source).notices)
    after = rewrite(source, max_loadables=1).after
    assert after.pinned == ("Conv_0",) and after.dla_share > 0.95


@pytest.mark.parametrize(("target", "stored"), [("dla-orin", [1, 192, 1, 197]), ("dla-xavier", [1, 192, 197, 1])])
def test_tokens_lie_where_the_chip_is_quicker(target, stored):
    source = model("(float[1,197,192] x) => (y) { y = MatMul(x, w) }", w=(192, 768))
    assert list(rewrite(source, target=target, dla_io=True).dla_io.inputs[0].shape) == stored


def test_a_one_hot_conv_takes_the_place_of_many_small_slices():
    picks = np.concatenate([np.arange(k, k + 4) for k in range(0, 30, 6)])
    text = "(float[1,32,2,2] x) => (y) { c = Conv(x, w)  r = Relu(c)  y = Gather<axis=1>(r, picks) }"
    source = model(text, picks=picks, w=(32, 32, 1, 1))
    assert Counter(node.op_type for node in rewrite(source).model.graph.node) == {"Relu": 1, "Conv": 2}


@pytest.mark.parametrize(
    ("text", "constants", "passes"),
    [
        ('(float[1,32,56,56] x) => (y) { y = Pad<mode="reflect">(x, p) }', {"p": [0, 0, 1, 1, 0, 0, 1, 1]}, 14),
        ("(float[1,50,96] x) => (y) { y = LayerNormalization(x, g) }", {"g": (96,)}, 18),
        ("(float[1,8,4,4] x) => (y) { y = Gelu(x) }", {}, 4),
        ("(float[10,1,8] x) => (h) { , h = GRU<hidden_size=16>(x, w, r) }", {"w": (1, 48, 8), "r": (1, 48, 16)}, 90),
        ("(float[10,1,8] x) => (h) { , h = LSTM<hidden_size=16>(x, w, r) }", {"w": (1, 64, 8), "r": (1, 64, 16)}, 80),
    ],
)
def test_recipes_stay_lean(text, constants, passes):
    report = rewrite(model(text.replace("{ ,", '{ "",'), opset=20, **constants))
    assert report.after.ms.passes <= passes and not report.after.gpu_layers


def test_a_silu_joins_its_convs_pass_and_another_form_does_not():
    def passes(gate):
        text = f"(float[1,16,8,8] x) => (y) {{ a = Conv(x, w)  {gate}  y = Mul(a, s) }}"
        return check(model(text, w=(16, 16, 1, 1), k=np.ones(16, np.float32))).after.ms.passes

    assert (passes("s = Sigmoid(a)"), passes("b = BatchNormalization(a, k, k, k, k)  s = Sigmoid(b)")) == (1, 2)
