"""Shows the library's log as one changing line on stderr, on a terminal only."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def status_line() -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from rewriter.report.console import console, text

    logger = logging.getLogger("rewriter")
    with console(stderr=True).status("Starting") as status:

        class Line(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                status.update(text(record.getMessage()))

        logger.addHandler(handler := Line())
        logger.setLevel(logging.INFO)
        try:
            yield
        finally:
            logger.removeHandler(handler)
