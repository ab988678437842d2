"""The one gate: holds all that the user asked for against the program that is written."""

from dataclasses import dataclass, field

from rewriter.execute.measures import USELESS
from rewriter.lower.program import Program
from rewriter.results.int8 import Emulation
from rewriter.results.verification import Build, Comparison
from rewriter.search.limits import unmet_placement, why_not_pinned
from rewriter.verify.precision import HalfCheck


@dataclass(frozen=True)
class Result:
    """The chosen program, and what was measured of it."""

    program: Program
    emulation: Emulation | None = None
    half: HalfCheck = field(default_factory=HalfCheck)
    verification: Comparison | None = None
    build: Build | None = None
    notices: tuple[str, ...] = ()
    quicker: "Result | None" = None  # if it misses --max-ms, what comes nearest without regard to --max-error

    @property
    def error(self) -> float:
        return self.emulation.limited_error if self.emulation else 0


def accept(result: Result) -> dict[str, str]:
    """Returns a message for each check that fails."""
    return unmet_limits(result) | _present(verification=_unverified(result), build=failed_build(result))


def unmet_limits(result: Result) -> dict[str, str]:
    """Returns a message for each kind of limit that the program does not meet."""
    unmet = unmet_placement(result.program)
    placement = f"{unmet[0].flag}: {unmet[0].message}" if unmet else ""
    return _present(placement=placement, time=_over_time(result), accuracy=_over_error(result))


def failed_build(result: Result) -> str:
    return result.build.summary if result.build and not result.build.built else ""


def unsound_in_fp16(result: Result) -> str:
    fault, program = result.half.fault, result.program
    return fault.summary if fault and fault.severe and (program.placement or program.job.fp16) else ""


def _present(**messages: str) -> dict[str, str]:
    return {check: message for check, message in messages.items() if message}


def _unverified(result: Result) -> str:
    comparison, strict = result.verification, result.program.job.strict
    if comparison and comparison.status == "failed":
        return comparison.summary
    if unsound := unsound_in_fp16(result):
        return unsound
    if strict and not (comparison and comparison.passed):
        return "--strict: the result was not verified in full."
    return ""


def _over_time(result: Result) -> str:
    """Any time can be met with less on DLA, so it conflicts with the options that forbid that."""
    program, job = result.program, result.program.job
    if not (job.max_ms and program.ms > job.max_ms and program.prepared.dla):
        return ""
    keeping = {
        "--split": job.split,
        "--standalone": job.standalone and not job.split,
        "--strict": job.strict and not job.split,
    }
    others, advice = [flag for flag, is_given in keeping.items() if is_given], ""
    best = program.ms
    if job.max_error and (quicker := result.quicker):
        if quicker.program.ms <= job.max_ms:
            others.insert(0, f"--max-error {job.max_error:g}")
            advice = f" At {quicker.program.ms:.3g} ms, the error is {quicker.error:.3g}."
        else:
            best, advice = quicker.program.ms, f" Within --max-error it is {program.ms:.3g} ms."
    conflict = f"conflicts with {' and '.join(others)}" if others else "is out of reach"
    pins = "" if any(keeping.values()) else why_not_pinned(program.prepared.dla)
    return f"--max-ms {job.max_ms:g} {conflict}: the best is an estimated {best:.3g} ms.{advice}{pins}"


def _over_error(result: Result) -> str:
    limit, emulation = result.program.job.max_error, result.emulation
    if not (emulation and emulation.real_inputs and emulation.limited_error > (limit or USELESS)):
        return ""
    if not limit:
        if emulation.error <= USELESS:  # the user's metric may have any unit
            return ""
        worst = max(emulation.outputs, key=lambda output: output.error)
        error = f"{worst.name!r} has an rms error of {worst.error:.0%}"
        if emulation.metric_error is not None:
            error = f"its error by --metric is {emulation.metric_error:.3g}"
        message = (
            f"INT8 ruins this model: {error}. Give --max-error with the "
            "largest error that you accept, such as 0.1, and enough layers will stay in FP16."
        )
        return message if result.program.uses_int8 else ""
    precision = "" if result.program.uses_int8 else ", with no layer in INT8"
    return f"--max-error {limit:g} is out of reach: the best is {emulation.limited_error:.3g}{precision}."
