"""Every option, declared once."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from rewriter.errors import InputError
from rewriter.job import kinds
from rewriter.job.kinds import COUNT, FLAG, NAMES, PATH, PER_CHANNEL, POSITIVE, TEXT, StrPath, one_of
from rewriter.job.option import Option, clash, option
from rewriter.job.project_file import with_project_file
from rewriter.results.verification import BACKENDS

_RESIZES, _BACKENDS = one_of("stretch", "crop", "letterbox"), one_of(*BACKENDS, repeatable=True)
_TARGETS = one_of("dla-orin", "dla-xavier", "tensorrt")

_target = partial(option, "Target")
_limit = partial(option, "Limits")
_model = partial(option, "Model")
_rewrites = partial(option, "What is rewritten")
_samples = partial(option, "Real inputs")
_precision = partial(option, "Precision")
_int8 = partial(_precision, implies="int8")
_application = partial(option, "For the application")
_buffers = partial(_application, implies="dla_io", dla_only=True)
_checks = partial(option, "Checks and reports")


@dataclass(frozen=True, kw_only=True)
class Job:
    """The fields are the keywords of `rewrite`. `Job.of` validates them."""

    config: StrPath | None = option("Project file", PATH, "FILE.toml", "Read options from it. The command line wins.")

    target: str = _target(_TARGETS, "NAME", "dla-orin (the default), dla-xavier or tensorrt.", default="dla-orin")
    trt_version: str | None = _target(TEXT, "X.Y", "The board's TensorRT. Default: 10.3, or 8.5 for Xavier.")
    jetpack: str | None = _target(TEXT, "X.Y", "Or the board's JetPack.", excludes="trt-version")
    module: str | None = _target(TEXT, "NAME", "For the time estimate, such as orin-nx-super.", dla_only=True)
    dla_clock: float | None = _target(POSITIVE, "MHZ", "Or DLA's clock.", excludes="module", dla_only=True)
    dla_core: int | None = _target(kinds.INDEX, "N", "The core to build for. Default: 0.", dla_only=True)

    max_ms: float | None = _limit(POSITIVE, "MS", "Give DLA only what fits this estimated time.", dla_only=True)
    max_loadables: int | None = _limit(COUNT, "N", "Keep on DLA only the N pieces with the most work.", dla_only=True)
    max_error: float | None = _limit(POSITIVE, "X", "The largest INT8 error to accept. Implies --int8.", implies="int8")
    strict: bool = _limit(FLAG, "", "Fail if a layer is left on the GPU, or the result was not verified.")

    input_shapes: Mapping[str, Sequence[int]] = _model(
        kinds.SHAPES, "NAME:1x3x224x224", "The shape of an input, dynamic or not.", key="input-shape"
    )
    inputs: Sequence[str] = _model(NAMES, "TENSOR,...", "Keep only what lies after these tensors.")
    outputs: Sequence[str] = _model(NAMES, "TENSOR,...", "Keep only what computes these tensors.")
    set_inputs: Mapping[str, Any] = _model(
        kinds.CONSTANTS, "NAME=VALUE", "Make an input a constant: a number, a list or a .npy file.", key="set-input"
    )

    exact: bool = _rewrites(FLAG, "", "Use no approximations, even if they are more precise than FP16.")
    all_dla: bool = _rewrites(FLAG, "", "Also rewrite what costs much more work on DLA, such as attention.")
    only: Sequence[str] = _rewrites(NAMES, "OP", "Rewrite only this operator.")
    skip: Sequence[str] = _rewrites(NAMES, "OP_OR_NODE", "Leave this operator or node alone.")
    operators: Sequence[StrPath | type] = _rewrites(kinds.OPERATORS, "FILE.py", "Add your own operators.")

    load_inputs: StrPath | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = _samples(
        kinds.SAMPLES,
        "FILE",
        "Real inputs: .npz, .npy, Polygraphy's JSON, or a folder of those, pictures or recordings.",
    )
    mean: Sequence[float] = _samples(PER_CHANNEL, "R,G,B", "Subtracted from pixels in 0..1, as in training.")
    std: Sequence[float] = _samples(PER_CHANNEL, "R,G,B", "Then divides the pixels: 1 for 0..1, 0.00392157 for 0..255.")
    bgr: bool = _samples(FLAG, "", "The model takes blue first, and so do --mean and --std.")
    resize: str | None = _samples(_RESIZES, "HOW", "Fit pictures by stretch (the default), crop or letterbox.")

    fp16: bool = _precision(FLAG, "", "Write a float16 graph. Implied for DLA under TensorRT 11.")
    int8: bool = _precision(FLAG, "", "Use INT8, and write its calibration cache to OUT.cache.")
    calib: StrPath | None = _int8(PATH, "FILE", "Start from this calibration cache.")
    tune: bool | None = _int8(kinds.CHOICE, "", "Tune even if the error is small. --no-tune keeps the float results.")
    metric: StrPath | None = _int8(kinds.METRIC, "NAME", f"The error to limit: {kinds.METRIC.expected}.")
    keep_fp16: Sequence[str] = _int8(NAMES, "NODE", "Keep this node in FP16.")
    qdq: bool = _int8(FLAG, "", "Write Q/DQ nodes, for TensorRT 11 or the GPU, and no cache.")
    save_emulation: StrPath | None = _int8(PATH, "FILE.onnx", "Write the emulated model.", rewrite_only=True)

    split: bool = _application(FLAG, "", "Write one loadable, and a head and a tail for the GPU.", dla_only=True)
    standalone: bool = _buffers(FLAG, "", "Build a loadable for cuDLA, and write its C header.")
    app: StrPath | None = _application(
        PATH, "DIR", "Also write a C project that runs the loadable.", implies="standalone", dla_only=True
    )
    states: Mapping[str, str] = _buffers(
        kinds.STATES, "OUTPUT=INPUT", "An output that is fed back as this input.", key="state"
    )
    dla_io: bool = _buffers(FLAG, "", "Make DLA's own tensors the inputs and outputs.")
    deepstream: StrPath | None = _application(PATH, "FILE", "Also write nvinfer's config file, or update yours.")

    backends: Sequence[str] = _checks(
        _BACKENDS, "NAME", f"Where to compare: {_BACKENDS.expected}.", key="backend", rewrite_only=True
    )
    build: bool = _checks(FLAG, "", "Also parse and build with the TensorRT that is installed.")
    kit: StrPath | None = _checks(PATH, "DIR", "Write a folder that tests this build on a board.", rewrite_only=True)
    verify: bool = _checks(
        FLAG, "", "Skip the comparison.", default=True, key="no-verify", excludes="backend", rewrite_only=True
    )
    reports: Sequence[StrPath] = _checks(
        kinds.PATHS, "FILE", "Write a report: .json, .html or JUnit .xml.", key="report"
    )

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Job:
        """Returns the validated job, with what its options imply. A value of None means that it was not given."""
        given = {name: OPTIONS[name].convert(value) for name, value in keywords.items() if value is not None}
        if "config" in given:
            given = with_project_file(given, OPTIONS)
        given = {name: value for name, value in given.items() if _DEFAULTS[name] is None or value != _DEFAULTS[name]}
        used = {name: each for name, each in OPTIONS.items() if name in given}
        for each in (each for name, each in used.items() if given[name] is not False):
            while each.implies and given.get(each.implies) is not True:
                given[each.implies], each = True, OPTIONS[each.implies]
        for first, second in itertools.permutations(used, 2):
            if why := clash((used[first], given[first]), (used[second], given[second])):
                raise InputError(why)
        return cls(**given)

    @property
    def lifts_budget(self) -> bool:
        return self.all_dla or self.strict

    @property
    def asks_for_dla(self) -> bool:
        """Whether an option says how DLA is to be used, so that the GPU alone is no answer."""
        return bool(self.lifts_budget or self.split or self.dla_io or self.max_ms or self.max_loadables)

    @property
    def files_read(self) -> tuple[object, ...]:
        """The files that no output of this run may replace."""
        return self.config, self.load_inputs, self.calib, self.metric, *self.operators, *self.set_inputs.values()


_DEFAULTS = vars(Job())
OPTIONS: dict[str, Option] = {
    each.name: replace(declared, key=declared.key or each.name.replace("_", "-"))
    for each in fields(Job)
    for declared in [each.metadata["option"]]
}
