"""Tells how far a run is, through the logger `rewriter`."""

import logging

progress = logging.getLogger("rewriter").info
