"""A useless INT8 model fails, and no accuracy is claimed that was not measured."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from helpers import model
from model_helpers import normal
from PIL import Image

from rewriter import CheckError, InputError, rewrite

NAMES = ("x", "a", "b", "c", "d", "y")
SAMPLES = {"x": normal(12, 16, 48, 48)}


def convs(**weights):
    conv = "Conv<pads=[1,1,1,1]>"
    body = f"a = {conv}(x, u)  b = Relu(a)  c = {conv}(b, v)  d = Relu(c)  y = {conv}(d, w)"
    shapes = dict.fromkeys("uvw", (16, 16, 3, 3))
    return model(f"(float[1,16,48,48] x) => (float[1,16,48,48] y) {{ {body} }}", **shapes | weights)


def cache(folder, names, bits="38d1b717"):
    (path := Path(folder, "given.cache")).write_text(
        "TRT-100300-EntropyCalibration2\n" + "".join(f"{name}: {bits}\n" for name in names)
    )
    return path


@pytest.mark.parametrize("verify", [True, False])
def test_a_useless_result_fails_unless_the_limit_allows_it(tmp_path, verify):
    options = {"calib": cache(tmp_path, NAMES), "load_inputs": SAMPLES, "verify": verify}
    with pytest.raises(CheckError, match="INT8 ruins this model: 'y'"):
        rewrite(convs(), reports=[tmp_path / "out.xml"], **options)
    assert ElementTree.parse(tmp_path / "out.xml").find(".//testcase[@name='accuracy']/failure") is not None
    assert rewrite(convs(), max_error=5, **options).int8.emulation.error > 0.5
    assert rewrite(convs(), max_error=0.1, **options).int8.emulation.error <= 0.1


def test_no_figure_is_printed_without_samples(cli, tmp_path):
    onnx.save(convs(), "in.onnx")
    done = cli("in.onnx", "out.onnx", "--calib", str(cache(".", NAMES)), "--report", "r.xml", "--report", "r.html")
    assert done.code == 0 and "Unknown, since no samples" in done.out
    assert "has an rms error" not in done.out + (tmp_path / "r.html").read_text()
    assert '<skipped message="no samples' in (tmp_path / "r.xml").read_text()


@pytest.mark.parametrize(("count", "said"), [(12, True), (300, False)])
def test_a_share_from_a_handful_says_how_little_it_means(cli, count, said):
    onnx.save(model("(float[1,16,1,1] x) => (float[1,16,1,1] y) { y = Conv(x, w) }", w=(16, 16, 1, 1)), "in.onnx")
    np.save("x.npy", normal(count, 16, 1, 1))
    text = " ".join(cli("in.onnx", "out.onnx", "--int8", "--load-inputs", "x.npy").out.split())
    assert "top answer on" in text and ("a rough figure" in text) == said


def test_the_cache_of_an_equalised_rewrite_is_refused_for_its_original(tmp_path):
    uneven = np.float32(2.0 ** -(np.arange(16) % 7)).reshape(16, 1, 1)
    source = convs(u=normal(16, 16, 1, 1) * uneven[:, None], v=normal(16, 16, 1, 1) / uneven)
    first = rewrite(source, tmp_path / "out.onnx", int8=True, load_inputs=SAMPLES)
    assert first.int8.equalised
    with pytest.raises(InputError, match="cache of a rewritten model"):
        rewrite(source, calib=first.int8.cache)
    assert rewrite(first.model, calib=first.int8.cache).int8.scales == pytest.approx(first.int8.scales)


def test_so_is_one_whose_equalised_tensors_also_hold_copies(tmp_path):
    (tmp_path / "in.cache").write_text("TRT-100300-EntropyCalibration2\nx: 3d000000\ny/equalised/copies: 3d000000\n")
    with pytest.raises(InputError, match="cache of a rewritten model"):
        rewrite(convs(u=normal(16, 16, 1, 1), v=normal(16, 16, 1, 1)), calib=tmp_path / "in.cache")


def test_a_cache_that_mostly_does_not_fit_is_refused(tmp_path):
    with pytest.raises(InputError, match="2 of this model's 6 tensors, and its others are for 11"):
        rewrite(convs(), calib=cache(tmp_path, ["x", "y", "11", "12", "13", "14"]))


def test_a_cache_may_cover_a_part_of_the_model_or_more_than_a_cut(tmp_path):
    unnamed = [f"(Unnamed Layer* {i}) [Constant]_output" for i in range(5)]
    assert rewrite(convs(), calib=cache(tmp_path, ["x", *unnamed], "3d000000"), load_inputs=SAMPLES).passed
    assert rewrite(convs(), calib=cache(tmp_path, NAMES), outputs=["a"]).passed


def test_no_rewrite_rests_on_pictures_whose_preprocessing_is_a_guess(tmp_path):
    body = "a = Conv(x, w)  b = Sin(a)  y = Conv(b, w)"
    source = model(f"(float[1,3,8,8] x) => (float[1,3,8,8] y) {{ {body} }}", w=(3, 3, 1, 1))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)).save(tmp_path / "a.png")
    assert rewrite(source, load_inputs=tmp_path).after.gpu_layers
    assert not rewrite(source, load_inputs=tmp_path, mean=[0], std=[1]).after.gpu_layers
