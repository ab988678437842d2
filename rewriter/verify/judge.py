"""Checks one backend's outputs against the tolerance, sample by sample."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from operators.ir import Array
from rewriter.execute.measures import distance, relative_rms, scaled_error
from rewriter.frontend.feeds import Feed, is_float
from rewriter.frontend.file import ModelFile
from rewriter.phrases import counted
from rewriter.results.verification import OutputComparison
from rewriter.verify.conditioning import Noise
from rewriter.verify.stated_errors import ApproximationSlack, StatedError
from rewriter.verify.tolerance import Tolerance


@dataclass
class _Record:
    """One output's results so far."""

    agreed: list[OutputComparison] = field(default_factory=list)
    differed: list[OutputComparison] = field(default_factory=list)
    undecided: list[OutputComparison] = field(default_factory=list)
    all_nan: list[OutputComparison] = field(default_factory=list)  # undecided too, but not worth a warning


class Judge:
    def __init__(
        self,
        truth: ModelFile,
        backend: str,
        tolerance: Tolerance,
        *,
        forgive_nan: bool = False,
        stated: Mapping[str, StatedError] | None = None,
    ) -> None:
        """With `forgive_nan`, a sample on which the reference model gives NaN is treated as an invalid input."""
        self.backend, self.tolerance, self.forgive_nan = backend, tolerance, forgive_nan
        self.noise = Noise(truth, tolerance.jitter)
        self.records: dict[str, _Record] = defaultdict(_Record)
        self.failure: tuple[Feed, str] | None = None  # the first sample that differed, and how
        self.excused: dict[str, int] = {}
        self.slack = ApproximationSlack(truth, stated or {})
        self.within_stated: dict[str, float] = {}  # the largest difference that only the approximations explain

    def add(self, feed: Feed, want: dict[str, Array], got: dict[str, Array]) -> None:
        invalid = self.forgive_nan and any(is_float(array) and np.isnan(array).any() for array in want.values())
        for name, expected in want.items():
            if name not in got:
                self.fail(feed, self.unmeasured(name, "is missing"))
            elif got[name].dtype != expected.dtype:
                self.fail(feed, self.unmeasured(name, f"is {got[name].dtype}, expected {expected.dtype}"))
            else:
                self.judge(feed, name, expected, got[name], invalid)

    def judge(self, feed: Feed, name: str, want: Array, got: Array, invalid: bool) -> None:
        record, allowance = self.records[name], self.tolerance.allowance(want)
        if want.shape != got.shape:
            result = self.unmeasured(name, f"has shape {list(got.shape)}, expected {list(want.shape)}")
            wrong = np.array(True)
        elif (limit := self.tolerance.rms.get(name)) is not None:
            rms, largest = relative_rms(want, got), float(distance(want, got).max(initial=0))
            detail = "" if rms <= limit else f"has an rms error of {rms:.1%}, where INT8 explains {limit:.1%}"
            result = OutputComparison(name, self.backend, not detail, scaled_error(want, got), largest, rms, detail)
            return record.agreed.append(result) if result.passed else self.fail(feed, result)
        else:
            apart = distance(want, got)
            if (beyond := apart > allowance).any():
                allowance = allowance + self.slack.of(feed, name, want)
            wrong = apart > allowance
            if (explained := beyond & ~wrong).any():
                self.within_stated[name] = max(self.within_stated.get(name, 0), float(apart[explained].max()))
                got = np.where(explained, want, got)
            measures = scaled_error(want, got), float(apart.max(initial=0)), relative_rms(want, got)
            result = OutputComparison(name, self.backend, not wrong.any(), *measures, _describe(want, got, wrong))
            if result.passed and want.size and is_float(want) and np.isnan(want).all():
                return record.all_nan.append(replace(result, passed=False, detail="is all NaN in both models"))
            if result.passed:
                return record.agreed.append(result)
            if invalid and np.isinf(apart[wrong]).all() and is_float(want):
                return record.undecided.append(replace(result, detail="has NaN in other places than the original's"))
        excused = not self.failure and self.noise.excuse(feed, name, want, got, allowance)
        if excused is None:
            return record.undecided.append(replace(result, detail="differs, but rounding alone changes it as much"))
        if not excused:
            return self.fail(feed, result)
        self.excused[name] = max(self.excused.get(name, 0), int(np.count_nonzero(wrong)))
        return record.agreed.append(replace(result, passed=True, error=scaled_error(want, np.where(wrong, want, got))))

    def unmeasured(self, name: str, detail: str) -> OutputComparison:
        return OutputComparison.unmeasured(name, self.backend, detail)

    def fail(self, feed: Feed, result: OutputComparison) -> None:
        self.records[result.name].differed.append(result)
        self.failure = self.failure or (feed, f"on {self.backend}, output {result.name!r} {result.detail}")

    @property
    def outputs(self) -> list[OutputComparison]:
        decisive = (
            record.differed or record.agreed or record.undecided or record.all_nan for record in self.records.values()
        )
        return [max(results, key=lambda result: result.error) for results in decisive]

    @property
    def undecided(self) -> list[str]:
        """Returns a message for each output that did not pass. Without a `failure`, no sample decided those."""
        return [f"output {output.name!r} {output.detail}" for output in self.outputs if not output.passed]

    @property
    def unsettled(self) -> list[str]:
        return [
            name
            for name, record in self.records.items()
            if record.differed or record.undecided or record.all_nan or name in self.excused
        ]

    @property
    def warnings(self) -> list[str]:
        excused = [
            f"Output {name!r} has {counted(count, 'value')} out of tolerance on {self.backend}. That is accepted, "
            "because rounding alone changes the original there just as much."
            for name, count in self.excused.items()
        ]
        excused += [
            f"Small values of output {name!r} differ by up to {largest:.1e}, within the approximations' stated errors."
            for name, largest in self.within_stated.items()
        ]
        return excused + [
            f"Some samples did not count: on them, output {name!r} {record.undecided[0].detail}."
            for name, record in self.records.items()
            if record.undecided and record.agreed
        ]


def _describe(want: Array, got: Array, wrong: Array) -> str:
    if not wrong.any():
        return ""
    worst = np.unravel_index(np.argmax(np.where(wrong, distance(want, got), -1)), want.shape)
    found, expected = (f"{float(side[worst]):.7g}" if is_float(want) else f"{side[worst]}" for side in (got, want))
    where = f"[{', '.join(map(str, worst))}]"
    return f"differs in {np.count_nonzero(wrong):,} of {want.size:,} values: {where} is {found}, expected {expected}"
