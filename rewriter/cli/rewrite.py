"""onnx-rewrite IN.onnx OUT.onnx"""

from pathlib import Path
from typing import Any

import click

from rewriter.cli import options
from rewriter.cli.progress import progress


@click.command(hidden=True)
@click.argument("model", metavar="IN.onnx", type=options.PATH)
@click.argument("output", metavar="OUT.onnx", type=options.PATH)
@options.target_options
@options.input_shape
@options.policy_options
@click.option("--no-verify", "verify", flag_value=False, default=True, help="Skip the comparison.")
def command(model: Path, output: Path, **settings: Any) -> None:
    """Rewrite a model, verify the result and report."""
    from rewriter.api import rewrite

    with progress():
        report = rewrite(model, output, **settings)
    print(report)
