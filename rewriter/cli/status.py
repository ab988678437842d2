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
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    from rewriter.report.console import console, text

    logger = logging.getLogger("rewriter")
    with console(stderr=True).status("Starting") as status:

        class Line(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                line, share = Table.grid(padding=(0, 1)), getattr(record, "share", None)
                bar = () if share is None else (ProgressBar(1, share, width=30), f"{share:.0%}")
                line.add_row(text(record.getMessage()), *bar)
                status.update(line)

        logger.addHandler(handler := Line())
        logger.setLevel(logging.INFO)
        try:
            yield
        finally:
            logger.removeHandler(handler)
