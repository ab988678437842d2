"""`rewrite` and `check`. Their keyword arguments are the command's options."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from rewriter.errors import CheckError, InputError
from rewriter.model.export import to_proto
from rewriter.model.save import check_writable, data_path, refuse_reuse, save
from rewriter.model.weights import self_contained
from rewriter.pipeline import checks
from rewriter.pipeline.plan import Request, StrPath, plan, progress
from rewriter.report.files import rendered, report_paths, write_reports
from rewriter.results.report import Report
from rewriter.runtime.feeds import InputSource


def rewrite(
    model: StrPath | ModelProto,
    output: StrPath | None = None,
    *,
    target: str = "dla-orin",
    trt_version: str | None = None,
    jetpack: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    exact: bool = False,
    all_dla: bool = False,
    only: Iterable[str] = (),
    skip: Iterable[str] = (),
    load_inputs: InputSource | None = None,
    dla_io: bool = False,
    fp16: bool = False,
    int8: bool = False,
    calib: StrPath | None = None,
    strict: bool = False,
    verify: bool = True,
    backends: Sequence[str] = (),
    build: bool = False,
    reports: Iterable[StrPath] = (),
) -> Report:
    """Rewrite a model for the target, verify the result, and write it to `output` if that is given.

    The result is also in the report's `model`, unless it is written with external weights. A ModelProto that is passed
    in is not changed. Raises CheckError if a check fails and InputError for bad input; then no model is written.
    """
    request = Request(model, target, trt_version, jetpack, input_shapes or {}, exact, all_dla, only, skip, load_inputs)
    backends = [backends] if isinstance(backends, str) else backends
    if backends and not verify:
        raise InputError("--backend says where to compare, and --no-verify says not to. Give only one.")
    reports = report_paths(reports, spare=(model, output, load_inputs, calib))
    if output is not None:
        refuse_reuse("OUT", output, (load_inputs, calib))
        check_writable(output)
    checks.require_tools(backends, build)

    planned = plan(replace(request, dla_io=dla_io, fp16=fp16, int8=int8, calib=calib), "rewrite")
    result = to_proto(planned.model)
    done = planned.board.finish(result, planned.placement, planned.feeds, output, emulate=verify)
    report = replace(
        planned.report,
        notices=tuple(dict.fromkeys((*planned.report.notices, *done.notices))),
        trtexec=done.trtexec,
        set_device_type=done.set_device_type,
        dla_io=done.dla_io,
        int8=done.int8,
        verification=checks.verification(planned, result, backends) if verify else None,
        build=checks.build(planned, result) if build else None,
    )
    report = checks.judged(report, strict)
    if not report.passed:
        write_reports(report, reports)
        raise CheckError(report)

    if output is None:
        write_reports(report, reports)
        return replace(report, model=self_contained(result))
    progress("Writing")
    weights = data_path(result, Path(output))
    report = replace(report, output=str(output))
    report = replace(report, weights=str(weights)) if weights else replace(report, model=result.proto)
    cache = {Path(done.int8.cache): done.int8.text.encode()} if done.int8 and done.int8.cache else {}
    save(result, output, companions=cache | rendered(report, reports))
    return report


def check(
    model: StrPath | ModelProto,
    *,
    target: str = "dla-orin",
    trt_version: str | None = None,
    jetpack: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    exact: bool = False,
    all_dla: bool = False,
    only: Iterable[str] = (),
    skip: Iterable[str] = (),
    load_inputs: InputSource | None = None,
    build: bool = False,
    reports: Iterable[StrPath] = (),
) -> Report:
    """What the target refuses of a model as it is, and what `rewrite` would do about it.

    The report has `passed` if nothing is refused, edge layers aside. Raises InputError for bad input.
    """
    request = Request(model, target, trt_version, jetpack, input_shapes or {}, exact, all_dla, only, skip, load_inputs)
    reports = report_paths(reports, spare=(model, load_inputs))
    checks.require_tools((), build)
    planned = plan(request, "check")
    built = checks.build(planned, planned.original) if build else None
    report = checks.judged(replace(planned.report, build=built), strict=False)
    write_reports(report, reports)
    return report
