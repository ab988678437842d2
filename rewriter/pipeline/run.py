"""A whole run: plan, finish, check, report and save."""

from dataclasses import replace
from pathlib import Path

from rewriter.errors import CheckError
from rewriter.model.export import to_proto
from rewriter.model.load import ModelSource
from rewriter.model.save import check_writable, data_path, refuse_reuse, save
from rewriter.model.weights import self_contained
from rewriter.options import Options, StrPath
from rewriter.pipeline import checks
from rewriter.pipeline.plan import plan, progress
from rewriter.report.files import rendered, report_paths, write_reports
from rewriter.results.report import Report


def run_rewrite(source: ModelSource, output: StrPath | None, options: Options) -> Report:
    reports = report_paths(options.reports, spare=(source, output, *options.files_read))
    if output is not None:
        refuse_reuse("OUT", output, options.files_read)
        check_writable(output)
    checks.require_tools(options)

    planned = plan(source, options, "rewrite")
    result = to_proto(planned.model)
    done = planned.board.finish(result, planned.placement, planned.feeds, output)
    report = replace(
        planned.report,
        notices=tuple(dict.fromkeys((*planned.report.notices, *done.notices))),
        trtexec=done.trtexec,
        set_device_type=done.set_device_type,
        dla_io=done.dla_io,
        int8=done.int8,
        verification=checks.verification(planned, result) if options.verify else None,
        build=checks.build(planned, result) if options.build else None,
    )
    report = checks.judged(report, options.strict)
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


def run_check(source: ModelSource, options: Options) -> Report:
    reports = report_paths(options.reports, spare=(source, *options.files_read))
    checks.require_tools(options)
    planned = plan(source, options, "check")
    built = checks.build(planned, planned.original) if options.build else None
    report = checks.judged(replace(planned.report, build=built), strict=False)
    write_reports(report, reports)
    return report
