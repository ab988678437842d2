"""--deepstream: the outputs that nvinfer can take, the engine that it finds, and the user's own config."""

import configparser
import shlex
from pathlib import Path

import pytest
from helpers import model
from model_helpers import normal

from rewriter import CheckError, InputError, rewrite

CONFIG = Path("config.txt")
USERS = """# My detector
[property]
gie-unique-id = 7
# the old model
tlt-encoded-model=old.etlt
model-engine-file=old.engine
network-mode=1 # INT8
int8-calib-file=old.cache
enable-dla = 0
output-blob-names=gone
maintain-aspect-ratio=1
labelfile-path=étiquettes.txt
parse-bbox-func-name=Mine

[class-attrs-all]
batch-size=9
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def net(last="y = Relu(c)", shape="1,4,4,4", batch=1, **constants):
    return model(
        f"(float[{batch},3,4,4] x) => (float[{shape}] y) {{ c = Conv(x, w)  {last} }}", w=(4, 3, 1, 1), **constants
    )


def write(proto=None, **options):
    return rewrite(proto or net(), "out.onnx", deepstream=CONFIG, **{"std": 1} | options)


def keys():
    config = configparser.ConfigParser(interpolation=None)
    config.read(CONFIG, "latin-1")
    return dict(config["property"])


@pytest.mark.parametrize(
    ("proto", "options", "words"),
    [
        (net("y = Reshape(c, to)", "16,4", to=[16, 4]), {}, r"batch of 1, but 'y' has the shape \(16, 4\)"),
        (net("y = Reshape(c, to)", "1,128", 2, to=[1, 128]), {}, "batch of 2"),
        (net("y = Reshape(c, to)", "M,4", "N", to=[-1, 4]), {"target": "tensorrt"}, r"\(16, 4\)"),
        (net("y = ReduceMax<keepdims=0>(c)", ""), {}, "axis 0"),
        (net("f = Reshape(c, to)  i = NonZero(f)  y = Cast<to=1>(i)", "1,M", to=[-1]), {}, "depends on the data"),
        (net(), {"std": None}, "needs the model's preprocessing"),
        (net(), {"jetpack": "7.2.2"}, "no DeepStream"),
        (net(), {"trt_version": "11.1", "target": "tensorrt"}, "no DeepStream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_nvinfer_cannot_run_is_refused(proto, options, words):
    with pytest.raises(InputError, match=words):
        write(proto, **options)


def test_an_open_batch_on_axis_0_passes():
    write(net("y = Reshape(c, to)", "M,64", "N", to=[-1, 64]), target="tensorrt")


def test_of_a_split_model_the_cores_outputs_count():
    assert write(net("a = Asinh(c)  y = Reshape(a, to)", "16,4", to=[16, 4]), split=True).split.tail
    text = "(float[2,3,4,4] x) => (float[1,4,4,4] y) { s = Slice(x, zero, one)  y = Conv(s, w) }"
    with pytest.raises(CheckError, match="nvinfer"):
        write(model(text, zero=[0], one=[1], w=(4, 3, 1, 1)), split=True)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"dla_core": 1}, "out.onnx_b1_dla1_fp16.engine"),
        ({"target": "tensorrt"}, "out.onnx_b1_gpu0_fp32.engine"),
        ({"input_shapes": "x:2x3x4x4"}, "out.onnx_b2_dla0_fp16.engine"),
        ({"int8": True, "load_inputs": {"x": normal(4, 3, 4, 4)}}, "out.onnx_b1_dla0_int8.engine"),
    ],
)
def test_trtexec_and_nvinfer_save_the_engine_where_the_config_looks(options, name):
    report = write(**options)
    assert keys()["model-engine-file"] == name and f"--saveEngine={name}" in shlex.split(report.trtexec)


def test_a_new_model_does_not_lead_to_the_old_engine():
    write()
    (engine := Path(keys()["model-engine-file"])).write_text("built")
    write()
    other = net("y = Sigmoid(c)")
    with pytest.raises(InputError, match="Delete it"):
        write(other)
    rewrite(other, "out.onnx")
    with pytest.raises(InputError, match="Delete it"):
        write(other)
    engine.unlink()
    write(other)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("latin-1", "\n")])
def test_the_users_config_is_updated_in_place(encoding, newline):
    CONFIG.write_text(USERS, encoding, newline=newline)
    write()
    first = CONFIG.read_bytes()
    lines = first.decode(encoding.removesuffix("-sig")).split(newline)
    assert lines[:2] + lines[3:13] == [
        *("# My detector", "[property]", "gie-unique-id = 7", "# the old model"),
        *("model-engine-file=out.onnx_b1_dla0_fp16.engine", "# INT8", "network-mode=2", "enable-dla = 1"),
        *("output-blob-names=y", "maintain-aspect-ratio=1", "labelfile-path=étiquettes.txt"),
        "parse-bbox-func-name=Mine",
    ]
    assert lines[-5:] == ["network-type=0", "", "[class-attrs-all]", "batch-size=9", ""]
    write()
    assert CONFIG.read_bytes() == first


def test_formats_are_kept_only_for_the_models_outputs():
    CONFIG.write_text("[property]\noutput-io-formats=gone:fp16:chw;y:fp16:chw16")
    assert any("output-io-formats" in notice for notice in write().notices)
    assert keys()["output-io-formats"] == "y:fp16:chw16"
    CONFIG.write_text("[property]\noutput-io-formats=gone:fp16:chw")
    assert not any("output-io-formats" in notice for notice in write().notices)
    assert "output-io-formats" not in keys()


def test_network_type_is_written_only_if_it_is_absent():
    write()
    assert (keys()["network-type"], keys()["output-tensor-meta"]) == ("100", "1")
    CONFIG.write_text("[property]\nnetwork-type=2")
    write()
    assert keys()["network-type"] == "2" and "output-tensor-meta" not in keys()


def test_keys_of_an_earlier_run_go():
    write(int8=True, load_inputs={"x": normal(4, 3, 4, 4)}, resize="letterbox")
    write(target="tensorrt")
    assert not keys().keys() & {"int8-calib-file", "enable-dla", "use-dla-core", "maintain-aspect-ratio"}


def test_defaults_do_not_replace_the_users_preprocessing():
    CONFIG.write_text("[property]\nnet-scale-factor=0.00784313725\noffsets=127.5;127.5;127.5;\nmodel-color-format=1\n")
    with pytest.raises(InputError, match=r"--mean 0\.5,0\.5,0\.5 --std 0\.5 --bgr keeps it"):
        write(std=None)
    write(mean=0, std=1)
    assert (keys()["offsets"], keys()["model-color-format"]) == ("0;0;0", "0")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"my notes\n", "line 1"),
        (b"[application]\nenable-perf-measurement=1\n", r"no \[property\]"),
        ("[property]\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_file_that_is_no_config_is_left_alone(data, words):
    CONFIG.write_bytes(data)
    with pytest.raises(InputError, match=words):
        write()
    assert CONFIG.read_bytes() == data
