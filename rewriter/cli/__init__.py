"""The `onnx-rewrite` command. Each command imports what it needs when it runs, so that `--help` is quick."""

from rewriter.cli.app import main

__all__ = ["main"]
