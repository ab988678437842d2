"""A whole run: plan, finish, check, report and save."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path, PurePath

from rewriter.errors import CheckError
from rewriter.int8.values import activations
from rewriter.model.export import to_proto
from rewriter.model.load import ModelSource
from rewriter.model.save import check_writable, data_path, refuse_reuse, save, write_together
from rewriter.model.weights import self_contained
from rewriter.options import Options, StrPath
from rewriter.pipeline import assess, checks
from rewriter.pipeline.board import Finished
from rewriter.pipeline.plan import Plan, plan, with_choices
from rewriter.progress import progress
from rewriter.report import findings
from rewriter.report.files import rendered, report_paths, write_reports
from rewriter.results.int8 import Calibration
from rewriter.results.report import Report
from rewriter.targets import engine_spec
from rewriter.targets.placement import fallback_reason
from rewriter.trtexec import command
from rewriter.trtexec.kit import require_empty, writing_kit


def run_rewrite(source: ModelSource, output: StrPath | None, options: Options) -> Report:
    reports = report_paths(options.reports, spare=(source, output, *options.files_read))
    if output is not None:
        refuse_reuse("OUT", output, options.files_read)
        check_writable(output)
    if (emulation := options.save_emulation) is not None:
        cache = output and command.beside(Path(output), ".cache")
        refuse_reuse("--save-emulation", emulation, (source, output, cache, *reports, *options.files_read))
        check_writable(emulation)
    if options.kit is not None:
        require_empty(Path(options.kit))
    checks.require_tools(options)

    planned = plan(source, options, "rewrite")
    result = to_proto(planned.model)
    done = planned.board.finish(planned.model, result, planned.placement, output)
    planned = _with_calibrated_time(planned, done.int8.calibration) if done.int8 else planned
    path = PurePath("model.onnx" if output is None else output)
    report = replace(
        planned.report,
        notices=tuple(dict.fromkeys((*planned.report.notices, *done.notices))),
        trtexec=command.command_line(path, done.engine),
        set_device_type=done.set_device_type,
        dla_io=done.dla_io,
        int8=done.int8.calibration if done.int8 else None,
        verification=checks.verification(planned, result, done) if options.verify else None,
        build=checks.build(planned, done.model, done.engine) if options.build else None,
    )
    fallback = fallback_reason(planned.model.graph, planned.placement) if planned.placement and options.dla_io else ""
    report = checks.judged(report, options.strict, fallback)
    if not report.passed:
        write_reports(report, reports)
        raise CheckError(report)

    with contextlib.ExitStack() as stack:
        if options.kit is not None:
            stack.enter_context(writing_kit(Path(options.kit), [checks.kit_case(planned, done.model, done)]))
            report = replace(report, kit=str(options.kit))
        if output is None:
            write_together({path: [data] for path, data in (_extras(done) | rendered(report, reports)).items()})
            return replace(report, model=self_contained(done.model))
        return _saved(report, done, output, reports)


def _with_calibrated_time(planned: Plan, calibration: Calibration) -> Plan:
    graph = planned.model.graph
    in_half = {x for x in activations(graph) if x.name not in calibration.scales}
    after = assess.as_rewritten(graph, planned.board.target, planned.before, in_half)
    forms = {item.node: item.form for item in planned.report.rewrites}
    report = replace(planned.report, after=after.prediction, rewrites=findings.rewrites(planned.before, after, forms))
    return replace(planned, report=report)


def _extras(done: Finished) -> dict[Path, bytes]:
    """The files that were asked for by name."""
    if not (done.int8 and (path := done.int8.calibration.saved_emulation)):
        return {}
    return {Path(path): self_contained(done.int8.emulated).SerializeToString(deterministic=True)}


def _saved(report: Report, done: Finished, output: StrPath, reports: list[Path]) -> Report:
    """Writes the model and all that goes with it, or nothing."""
    progress("Writing")
    result, engine = done.model, done.engine
    weights, path = data_path(result, Path(output)), Path(output)
    report = replace(report, output=str(output))
    report = replace(report, weights=str(weights)) if weights else replace(report, model=result.proto)
    files = {Path(command.beside(path, ".cache")): engine.cache.encode()} if engine.cache else {}
    if command.is_long(report.trtexec or ""):
        script = Path(command.beside(path, ".build.sh"))
        files[script], report = os.fsencode(command.script(path, engine)), replace(report, script=str(script))
    save(result, output, companions=files | _extras(done) | rendered(report, reports))
    return report


def run_check(source: ModelSource, options: Options) -> Report:
    reports = report_paths(options.reports, spare=(source, *options.files_read))
    checks.require_tools(options)
    planned = plan(source, options, "check")
    built = None
    if options.build:
        engine = engine_spec.for_file(planned.original, planned.board.target, planned.input_shapes)
        built = checks.build(planned, planned.original, replace(engine, pinned=()))
    report = checks.judged(replace(with_choices(planned), build=built), strict=False)
    write_reports(report, reports)
    return report
