"""onnx-rewrite IN.onnx OUT.onnx"""

import os
import sys
from pathlib import Path
from typing import Any

import click

from rewriter.cli import options
from rewriter.cli.groups import CHECKS, PRECISION, GroupedCommand, option
from rewriter.cli.status import status_line
from rewriter.errors import CheckError


@click.command(cls=GroupedCommand, hidden=True)
@click.argument("model", metavar="IN.onnx", type=options.PATH)
@click.argument("output", metavar="OUT.onnx", type=options.PATH)
@options.target_options
@options.clock_options
@options.budget_options
@options.input_shape
@options.edit_options
@options.policy_options
@options.operators
@options.load_inputs
@options.picture_options
@options.split
@options.dla_core
@options.buffer_options
@option(PRECISION, "--fp16", is_flag=True, help="Write a float16 graph, which TensorRT 11 needs for DLA.")
@option(PRECISION, "--int8", is_flag=True, help="Also write OUT.cache, an INT8 calibration cache.")
@option(PRECISION, "--calib", type=options.PATH, metavar="FILE", help="For --int8: start from this calibration cache.")
@option(PRECISION, "--tune", is_flag=True, help="For --int8: change the weights so that they make up for the rounding.")
@option(PRECISION, "--max-error", type=float, metavar="X", help="For --int8: keep layers in FP16 until the error is X.")
@option(PRECISION, "--keep-fp16", metavar="NODE", multiple=True, help="For --int8: keep this node in FP16. Repeatable.")
@option(
    PRECISION, "--qdq", is_flag=True, help="For --int8: write Q/DQ nodes, for TensorRT 11 or the GPU, and no cache."
)
@option(
    PRECISION, "--save-emulation", type=options.PATH, metavar="FILE.onnx", help="For --int8: write the emulated model."
)
@option(CHECKS, "--strict", is_flag=True, help="Fail if a layer is left on the GPU, or the result was not verified.")
@options.backend
@options.build
@option(CHECKS, "--kit", type=options.PATH, metavar="DIR", help="Also write a folder that tests this build on a board.")
@option(CHECKS, "--no-verify", is_flag=True, help="Skip the comparison.")
@options.report
@click.pass_obj
def command(args: list[str], /, model: Path, output: Path, no_verify: bool, **settings: Any) -> None:
    """Rewrite a model, verify the result and report."""
    from rewriter.api import rewrite
    from rewriter.report.terminal import show_rewrite

    try:
        with status_line():
            report = rewrite(model, output, verify=not no_verify, **settings)
    except CheckError as error:
        comparison = error.report.verification
        fault = comparison and (comparison.divergence or comparison.fp16_fault)
        blamed = fault.skip if fault else ()
        skips = [word for node in blamed for word in ("--skip", node)]
        end = args.index("--") if "--" in args else len(args)
        show_rewrite(error.report, options.command_line([*args[:end], *skips, *args[end:]]) if skips else None)
        raise SystemExit(1) from None
    try:
        show_rewrite(report)
    except (OSError, SystemExit):  # stdout is closed or full; the model is written, so the exit must stay 0
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
