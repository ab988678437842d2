"""Runs each operator's own cases through the real pipeline."""

from rewriter.selftest.trial import Trial, run_case

__all__ = ["Trial", "run_case"]
