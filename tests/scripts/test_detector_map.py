"""The script behind the README's mAP."""

import numpy as np
import onnx
import pytest
from helpers import model
from PIL import Image

pytest.importorskip("pycocotools")

import detector_map


def detector(path, box):
    """A YOLOv8 head that finds one box of class 1 in every 64x64 frame."""
    rows = np.zeros((1, 6, 60), np.float32)
    rows[0, :4], rows[0, 5, 0] = np.array(box)[:, None], 0.9
    text = "(float[1,3,64,64] x) => (float[1,6,60] y) { m = ReduceMax<keepdims=0>(x)  z = Sub(m, m)  y = Add(z, rows) }"
    onnx.save(model(text, rows=rows), path)
    return str(path)


def test_labels_follow_the_letterbox(tmp_path, capsys):
    (photos := tmp_path / "photos").mkdir()
    Image.new("RGB", (128, 64), "red").save(photos / "a.png")
    (tmp_path / "a.txt").write_text("1 0.75 0.25 0.5 0.5\n")
    # The photo fills rows 16 to 48. The second box overlaps the label by 0.78, which counts at 6 of 10 thresholds.
    models = detector(tmp_path / "right.onnx", [48, 24, 32, 16]), detector(tmp_path / "off.onnx", [48, 26, 32, 16])
    detector_map.main([str(photos), str(tmp_path), *models])
    assert [line.split(": ")[1] for line in capsys.readouterr().out.splitlines()] == ["100.0 mAP", "60.0 mAP"]
