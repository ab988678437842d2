"""The errors that users see."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rewriter.results.report import Report


class InputError(Exception):
    """Wrong usage or bad input. The message is one line that names the cause and the remedy."""


class CheckError(Exception):
    """A rewrite failed a check, so no model was written. `report` says what was found."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return " ".join(self.report.failures.values())
