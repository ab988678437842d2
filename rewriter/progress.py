"""Tells how far a run is, through the logger `rewriter`."""

import logging


def progress(step: str, share: float | None = None) -> None:
    """`share` is how much of a long step is done."""
    logging.getLogger("rewriter").info(step, extra={"share": share})
