"""onnx-rewrite check"""

import click


@click.command()
def command() -> None:
    """Show what the target refuses and what can be rewritten."""
