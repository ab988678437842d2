"""The lines that --int8 adds to a summary."""

from collections.abc import Iterator

from rewriter.phrases import counted
from rewriter.report.speed import milliseconds, percent
from rewriter.results.int8 import Calibration, Emulation, OutputError

_MOST_OUTPUTS = 3
_HANDFUL = 50  # samples; a share from fewer may be off by more than 10 points
_LARGE_ERROR = 0.1
_AGREEMENTS = {
    "top answer": "the float model's top answer on {:s} of the samples",
    "overlap": "{:s} IoU with the float model",
    "average precision": "{:s} AP against the float model",
}


def rows(calibration: Calibration) -> Iterator[tuple[str, str]]:
    """Yields each line with its heading."""
    if calibration.scales:
        yield "INT8", _scales(calibration)
    elif calibration.cache:
        yield "INT8", f"{calibration.cache} holds no scales, and the command does not read it."
    if (emulation := calibration.emulation) and emulation.real_inputs:
        worst = sorted(emulation.outputs, key=lambda output: -output.error)[:_MOST_OUTPUTS]
        said = list(map(_output, worst))
        if emulation.metric_error is not None:
            said.append(f"The error by --metric {emulation.metric} is {emulation.metric_error:.3g}.")
        is_rough = emulation.samples < _HANDFUL and any(output.measure not in (None, "cosine") for output in worst)
        said.append(f"{'This is a rough figure, emulated' if is_rough else 'Emulated'} on {_data(emulation)}.")
        if calibration.scales and (advice := _advice(calibration, emulation)):
            said.append(advice)
        yield "Accuracy", " ".join(said)
    elif calibration.scales:
        yield "Accuracy", f"Unknown, since {why_unmeasured(calibration)}."
    if calibration.scales and calibration.fp16:
        cost = f" That adds about {milliseconds(calibration.fp16_ms)} ms." if calibration.fp16_ms else ""
        most = max(calibration.fp16, key=lambda kept: len(kept.tensors))
        because = "partly because" if len(calibration.fp16) > 1 else "because"
        yield "In FP16", f"{percent(calibration.fp16_share)} of the work, {because} {most.reason}.{cost}"


def why_unmeasured(calibration: Calibration) -> str:
    return "the model does not run on the CPU" if calibration.samples else "no samples were given with --load-inputs"


def _scales(calibration: Calibration) -> str:
    where = " for Q/DQ nodes" if calibration.qdq else f" in {calibration.cache}" if calibration.cache else ""
    sources = {source: count for source, count in calibration.sources.items() if count}
    if len(sources) == 1:
        said = [f"{counted(len(calibration.scales), f'{next(iter(sources))} scale')}{where}."]
    else:
        counts = ", ".join(f"{count:,} {source}" for source, count in sources.items())
        said = [f"{counted(len(calibration.scales), 'scale')}{where}{': ' if counts else ''}{counts}."]
    steps = {
        f"equalised {counted(calibration.equalised, 'tensor')}": calibration.equalised,
        f"added {counted(calibration.rescaled, 'Scale layer')}": calibration.rescaled,
        f"copied channels in {counted(calibration.copied, 'tensor')}": calibration.copied,
        f"used cheaper forms for {calibration.coarse:,} of the norms and GELUs": calibration.coarse,
        f"tuned the weights of {counted(calibration.tuned, 'layer')}": calibration.tuned,
    }
    if done := ", ".join(step for step, count in steps.items() if count):
        said.append(f"{done[0].upper()}{done[1:]}.")
    if calibration.saved_emulation:
        said.append(f"The emulated model is {calibration.saved_emulation}.")
    return " ".join(said)


def _data(emulation: Emulation) -> str:
    samples = counted(emulation.samples, "sample")
    if emulation.stream:
        return f"the stream of {samples}, with its own state fed back"
    if emulation.held_out:
        return f"{samples} set aside from calibration"
    return f"the {samples} used for calibration, so the error may be too low"


def _output(output: OutputError) -> str:
    parts = ", ".join(f"{part.error:.1%} in [{':, ' * part.axis}{part.start}:{part.stop}]" for part in output.parts)
    error = f"an rms error of {parts or format(output.error, '.1%')}"
    if output.source_error is not None:
        error += f", where the quantised original has {output.source_error:.1%}"
    if output.agreement is None:
        return f"{output.name!r} has {error}."
    form = _AGREEMENTS.get(output.measure or "")
    agreement = form.format(percent(output.agreement)) if form else f"a cosine similarity of {output.agreement:.4f}"
    return f"{output.name!r}, read as {output.holds}, has {agreement}, and {error}."


def _advice(calibration: Calibration, emulation: Emulation) -> str:
    if calibration.max_error or emulation.limited_error <= _LARGE_ERROR:  # with a limit, the user has said what will do
        return ""
    samples = "" if emulation.held_out or emulation.stream else " With ten samples or more, the weights are tuned too."
    return f"--max-error can trade speed for accuracy.{samples}"
