"""onnx-rewrite plan"""

import os
import sys
from pathlib import Path
from typing import Any

import click

from rewriter.cli import options
from rewriter.cli.status import status_line


@click.command(cls=options.GroupedCommand, short_help="Distribute several models over DLA's cores and the GPU.")
@click.argument("board", metavar="BOARD.toml", type=options.PATH)
@click.argument("folder", metavar="[DIR]", type=options.PATH, required=False)
@options.of_job(*options.TARGET, "kit", "verify", "reports")
@click.pass_obj
def command(args: list[str], /, board: Path, folder: Path | None, **settings: Any) -> None:
    """Choose a form and a device for each model in BOARD.toml, so that every frame rate holds with the least GPU.

    With DIR, verify the models and write them there, with one script that builds them all. Exits 1 if nothing fits,
    and then shows the nearest plan and what would make it fit.

    \b
    jetpack = "6.2"           # any option, for all models
    gpu-reserved = 0.4        # the share of the GPU that the rest of the application needs
    [[model]]
    name = "detector"
    input = "yolov8n.onnx"
    fps = 30                  # and max-latency in ms, or options of its own
    """
    from rewriter.api import plan
    from rewriter.report.plan import show_plan

    with status_line():
        result = plan(board, folder, **settings)
    try:
        show_plan(result, options.command_line([*_without_kit(args), "planned"]))
    except (OSError, SystemExit):  # stdout is closed or full, which must not change the exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if not result.passed:
        raise SystemExit(1)


def _without_kit(args: list[str]) -> list[str]:
    """A kit's folder has to be new."""
    pairs = zip(["", *args], args, strict=False)
    return [word for before, word in pairs if before != "--kit" and word.partition("=")[0] != "--kit"]
