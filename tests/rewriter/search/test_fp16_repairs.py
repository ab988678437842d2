"""What emulated FP16 shows to be unsound is repaired, or the run fails."""

import numpy as np
import onnx
import pytest
from helpers import model
from model_helpers import normal, ops, run
from onnx.reference import ReferenceEvaluator

from operators.registry import built_in
from rewriter import CheckError, check, rewrite
from rewriter.execute.measures import relative_rms

X, Y = "float[1,8,8,8] x", "float[1,8,8,8] y"
EYE = np.eye(8, dtype=np.float32).reshape(8, 8, 1, 1)
NEAR_ONE = np.random.default_rng(0).uniform(3, 6, (1, 8, 8, 8)).astype(np.float32)
ATTENTION = """(float[1,16,32] x) => (float[1,16,32] y) {
    q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(q)  s = MatMul(q, k)  c = Mul(s, scale)  p = Softmax(c)
    y = MatMul(p, x) }"""


def attention():
    return model(ATTENTION, w=25 * normal(32, 32), scale=np.float32(0.17))


def squares():
    body = "a = Conv(x, w)  s = Mul(a, a)  t = Mul(s, k)  y = Conv(t, w)"
    return model(f"({X}) => ({Y}) {{ {body} }}", w=EYE, k=np.float32(1e-3))


@pytest.fixture
def lossy_neg(monkeypatch):
    def with_offset(offset):
        operator = next(operator for operator in built_in() if operator.name == "Neg")
        monkeypatch.setattr(type(operator), "reconstruct", lambda self, n, b: offset - b.relu(n.inputs[0] + offset))
        return model(f"({X}) => ({Y}) {{ n = Neg(x)  y = Tanh(n) }}")

    return with_offset


@pytest.mark.parametrize("options", [{}, {"verify": False}, {"fp16": True}, {"dla_io": True}])
def test_a_node_whose_rewrite_is_far_worse_is_left_as_it_was(options):
    body = "a = Conv(x, w)  h = HardSwish(a)  s = Sigmoid(h)  b = Log(s)  y = Conv(b, w)"
    source = model(f"({X}) => ({Y}) {{ {body} }}", w=EYE)
    report = rewrite(source, load_inputs={"x": NEAR_ONE}, **options)
    assert "Log" in ops(report.model) and "HardSwish" not in ops(report.model)
    assert any("clearly worse in FP16: Log_3." in notice for notice in report.notices)
    if report.verification:
        assert report.verification.fp16[0].rewritten < 3 * report.verification.fp16[0].original
    if not options:
        assert rewrite(report.model, load_inputs={"x": NEAR_ONE}).model == report.model
        assert check(source, load_inputs={"x": NEAR_ONE}).after == report.after


def test_every_such_node_is_found_and_no_other():
    body = "a = Conv(x, w)  r = Sqrt(a)  s = Sigmoid(a)  b = Log(s)  t = Sigmoid(x)  c = Log(t)  y = Add(b, c)"
    source = model(f"({X}) => ({Y}, float[1,8,8,8] r) {{ {body} }}", w=EYE)
    found = ops(rewrite(source, load_inputs={"x": NEAR_ONE}).model)
    assert found.count("Log") == 2 and "Sqrt" not in found


def test_generated_inputs_prompt_a_repair_unless_verification_is_off(lossy_neg):
    source = lossy_neg(3000)
    assert "Neg" in ops(rewrite(source).model) and "Neg" not in ops(rewrite(source, verify=False).model)
    with pytest.raises(CheckError) as failure:
        rewrite(source, strict=True)
    assert "lose accuracy in FP16" in failure.value.report.left[0].declined


def test_a_slight_loss_is_borne_only_where_dla_alone_was_asked_for(lossy_neg):
    source = lossy_neg(40)
    assert "Neg" in ops(rewrite(source).model)
    fault = rewrite(source, strict=True).verification.fp16_fault
    assert not fault.severe and "--skip Neg_0 avoids it" in fault.summary


def test_a_loss_with_many_suspects_gets_no_list_of_options(lossy_neg):
    lossy_neg(40)
    body = " ".join(f"t{i + 1} = Transpose<perm=[0,1,3,2]>(t{i})" for i in range(8))
    source = model(f"(float[1,8,8,8] t0) => (float[1,512] y) {{ {body}  f = Flatten(t8)  y = Neg(f) }}")
    fault = rewrite(source, strict=True, dla_io=True).verification.fp16_fault
    assert len(fault.skip) > 6 and "--skip" not in fault.summary and "--load-inputs" in fault.summary


@pytest.mark.parametrize("release", ["8.6", "10.3", "11.0"])
@pytest.mark.parametrize("real", [True, False])
def test_gpu_layers_that_overflow_stay_in_float32(release, real):
    source, x = attention(), normal(1, 16, 32)
    options = {"target": "tensorrt", "trt_version": release, "fp16": True, "load_inputs": {"x": x} if real else None}
    report = rewrite(source, **options)
    assert relative_rms(run(source, x=x)[0], ReferenceEvaluator(report.model).run(None, {"x": x})[0]) < 1e-2
    assert report.trtexec.count(":fp32") == (0 if release == "11.0" else 3)
    assert rewrite(report.model, **options).model == report.model


def test_the_tail_of_a_split_is_protected_too(tmp_path):
    body = "a = Conv(x, w)  b = Conv(a, w)  t = Atan(b)  s = Mul(t, large)  u = Mul(s, s)  y = Mul(u, small)"
    source = model(f"({X}) => ({Y}) {{ {body} }}", w=EYE, large=np.float32(999), small=np.float32(1e-4))
    report = rewrite(source, split=True, skip=["Atan"], load_inputs={"x": NEAR_ONE})
    assert report.split.tail.trtexec.count(":fp32") == 2 and report.verification.fp16[0].rewritten < 0.05


def test_layers_that_real_samples_overflow_leave_dla():
    samples = normal(40, 8, 8, 8)
    assert not rewrite(squares(), load_inputs={"x": samples}).after.gpu_layers
    samples[2] *= 300  # not among those that are compared
    report = rewrite(squares(), load_inputs={"x": samples})
    assert report.trtexec.count(":fp32") == 2 and "Mul_1:GPU,Mul_2:GPU" in report.trtexec
    assert report.verification.fp16[0].rewritten < 5e-3
    with pytest.raises(CheckError, match="--strict"):
        rewrite(squares(), load_inputs={"x": samples}, strict=True)


def test_generated_inputs_that_overflow_the_original_move_nothing_off_dla():
    source = model(f"({X}) => ({Y}) {{ a = Conv(x, w)  s = Mul(a, a)  y = Conv(s, w) }}", w=999 * EYE)
    report = rewrite(source)
    assert not report.after.gpu_layers and "Give --load-inputs" in " ".join(report.verification.warnings)


def test_an_overflow_that_does_no_harm_stays_on_dla():
    source = model(f"({X}) => ({Y}) {{ a = Conv(x, w)  s = Mul(a, a)  y = Min(s, x) }}", w=999 * EYE)
    assert not rewrite(source, load_inputs={"x": NEAR_ONE}).after.gpu_layers


def test_an_overflow_that_nothing_mends_fails(cli, tmp_path):
    body = "h = Cast<to=10>(x)  s = Mul(h, h)  q = Mul(s, k)  y = Cast<to=1>(q)"
    onnx.save(model(f"({X}) => ({Y}) {{ {body} }}", k=np.float16(1e-3)), "in.onnx")
    np.save("x.npy", 100 * NEAR_ONE)
    done = cli("in.onnx", "out.onnx", "--load-inputs", "x.npy", "--no-verify", "--report", "out.xml")
    assert done.code == 1 and "overflow" in done.out and not (tmp_path / "out.onnx").exists()
    assert "<failure" in (tmp_path / "out.xml").read_text()


def test_layers_whose_values_underflow_leave_dla():
    body = "a = Conv(x, w)  s = Mul(a, a)  b = Conv(s, v)  c = Tanh(b)  y = Conv(c, v)"
    source = model(f"({X}) => ({Y}) {{ {body} }}", w=EYE / 1e5, v=EYE * 6e4)
    report = rewrite(source, load_inputs={"x": NEAR_ONE})
    assert "--layerPrecisions=Mul_1:fp32,Conv_2:fp32 " in report.trtexec
    assert report.verification.fp16[0].rewritten < 0.05


def test_a_model_that_fp16_ruins_on_real_samples_fails():
    chain = " ".join(f"t{i + 1} = Conv(t{i}, w)" for i in range(70))
    source = model(f"({X}) => ({Y}) {{ t0 = Conv(x, v)  {chain}  y = Relu(t70) }}", w=EYE, v=EYE / 1e10)
    with pytest.raises(CheckError, match="FP16 ruins this model"):
        rewrite(source, load_inputs={"x": NEAR_ONE})
    assert rewrite(source, target="tensorrt", load_inputs={"x": NEAR_ONE}).passed


def test_probabilities_that_are_all_near_zero_are_no_ruin():
    source = model(f"({X}) => ({Y}) {{ a = Conv(x, w)  y = Sigmoid(a) }}", w=-EYE)
    assert rewrite(source, load_inputs={"x": NEAR_ONE + 20}).passed
