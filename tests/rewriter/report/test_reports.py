"""The stored reports, on which other people's scripts depend."""

import json
import math
import re
from xml.etree import ElementTree

import onnx
import pytest
from helpers import ROOT, model

from rewriter import CheckError, check, rewrite
from rewriter.phrases import by_count
from rewriter.report.files import to_json
from rewriter.report.wording import magnitude
from rewriter.results.verification import Comparison, OutputComparison

# A field may be added here. To remove one, or to change its meaning, raise the schema's number.
PREDICTION = "layers gpu_layers edge_layers refused_layers loadables doubtful macs pinned nodes"
FIELDS = {
    "": "schema kind passed failures source output weights target trt_version version_assumed before after rewrites"
    " approximations left notices verification build trtexec set_device_type dla_io int8",
    "before": PREDICTION,
    "after": PREDICTION,
    "after.nodes": "name op device verdict reason remedy tier loadable macs origin",
    "rewrites": "node op operators layers form",
    "approximations": "operator range fp32_error fp16_error measure nodes",
    "left": "ops reason declined remedy nodes",
    "verification": "status summary outputs samples warnings divergence fp16",
    "verification.outputs": "name backend passed error max_abs rms detail",
    "verification.fp16": "name original rewritten",
}


def mixed():
    """An approximation, an exact rewrite, and a layer that stays."""
    body = "a = Conv(x, w)  b = Erf(a)  c = HardSwish(b)  d = Conv(c, w)  y = Floor(d)"
    return model(f"(float[1,16,8,8] x) => (float[1,16,8,8] y, float[1,16,8,8] d) {{ {body} }}", w=(16, 16, 1, 1))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.json"
    rewrite(mixed(), reports=[path])
    return json.loads(path.read_text())


@pytest.mark.parametrize("where", FIELDS)
def test_the_fields_of_schema_1_are_there_and_documented(stored, where):
    part = stored
    for key in filter(None, where.split(".")):
        part = part[key][0] if isinstance(part[key], list) else part[key]
    assert stored["schema"] == 1 and set(part) >= set(FIELDS[where].split())
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/reports.md").read_text("utf-8")))
    assert set(part) <= documented


def test_the_figures(stored):
    before, after = stored["before"], stored["after"]
    assert (before["gpu_layers"], before["loadables"], before["macs"]) == (3, 2, 2 * 16 * 16 * 8 * 8)
    assert (after["gpu_layers"], after["loadables"], after["pinned"]) == (1, 1, [])
    assert [item["node"] for item in stored["rewrites"]] == ["Erf_1", "HardSwish_2"]
    assert [used["nodes"] for used in stored["approximations"]] == [["Erf_1"]]
    assert [(left["ops"], left["nodes"]) for left in stored["left"]] == [({"Floor": 1}, ["Floor_4"])]


def test_an_infinite_error_is_valid_json():
    output = OutputComparison("y", "ort-cpu", False, math.inf, math.nan, 1.0)
    (stored,) = json.loads(to_json(Comparison("failed", "", (output,))))["outputs"]
    assert (stored["error"], stored["max_abs"], stored["rms"]) == (None, None, 1.0)


def outcomes(path):
    suite = ElementTree.parse(path).find("testsuite")
    found = {case.get("name"): next((child.tag for child in case), "passed") for case in suite}
    counts = [len(found), *(list(found.values()).count(tag) for tag in ("failure", "skipped"))]
    assert [int(suite.get(key)) for key in ("tests", "failures", "skipped")] == counts
    return found


def test_junit_has_a_case_for_each_check_and_output(tmp_path):
    path = tmp_path / "report.xml"
    with pytest.raises(CheckError):
        rewrite(mixed(), strict=True, reports=[path])
    assert outcomes(path).items() >= {"placement": "failure", "d on ort-cpu": "passed"}.items()
    rewrite(mixed(), verify=False, reports=[path])
    assert outcomes(path) == {"placement": "passed", "verification": "skipped"}
    check(mixed(), reports=[path])
    assert outcomes(path) == {"placement": "failure"}


def test_junit_stays_well_formed_whatever_the_names(tmp_path):
    odd = model("(float[1,4,5,6] x) => (float[1,4,5,6] y) { y = Relu(x) }")
    odd.graph.node[0].output[0] = odd.graph.output[0].name = '<y a="\x01">&'
    onnx.save(odd, tmp_path / "<&>.onnx")
    rewrite(tmp_path / "<&>.onnx", reports=[tmp_path / "report.xml"])
    assert outcomes(tmp_path / "report.xml")[r'<y a="\x01">& on ort-cpu'] == "passed"


def test_figures_in_words():
    assert [magnitude(n) for n in (999, 1000, 999_499, 999_500, 56_510_400)] == ["999", "1 k", "999 k", "1 M", "56.5 M"]
    assert by_count("abbccc", most=1) == "3 c and 3 more"
