"""The lines that --int8 adds to a summary."""

from collections.abc import Iterator

from rewriter.phrases import counted
from rewriter.report.speed import milliseconds, percent
from rewriter.results.int8 import Calibration, Emulation, OutputError

_MOST_OUTPUTS = 3
_HANDFUL = 50  # samples; a share from fewer may be off by more than 10 points
_LARGE_ERROR = 0.1
_AGREEMENTS = {
    "top answer": "{:s} of top answers equal",
    "overlap": "{:s} IoU with the float model's",
    "average precision": "{:s} AP against the float model's boxes",
}


def rows(calibration: Calibration) -> Iterator[tuple[str, str]]:
    """Yields each line with its heading."""
    if calibration.scales:
        yield "INT8", _scales(calibration)
    elif calibration.cache:
        yield "INT8", f"{calibration.cache} holds no scales, and the command does not read it."
    if (emulation := calibration.emulation) and emulation.real_inputs:
        worst = sorted(emulation.outputs, key=lambda output: -output.error)[:_MOST_OUTPUTS]
        said = [f"Emulated on {_data(emulation)}.", *map(_output, worst)]
        if emulation.metric_error is not None:
            said.append(f"The error by --metric {emulation.metric} is {emulation.metric_error:.3g}.")
        if emulation.samples < _HANDFUL and any(output.measure not in (None, "cosine") for output in worst):
            said.append("A percentage from so few samples means little.")
        yield "Accuracy", " ".join(said)
        if calibration.scales and (advice := _advice(calibration, emulation)):
            yield "Accuracy", advice
    elif calibration.scales:
        yield "Accuracy", f"Unknown, since {why_unmeasured(calibration)}."
    if calibration.scales and calibration.fp16:
        cost = f", which adds an estimated {milliseconds(calibration.fp16_ms)} ms" if calibration.fp16_ms else ""
        most = max(calibration.fp16, key=lambda kept: len(kept.tensors))
        which = "The main reason" if len(calibration.fp16) > 1 else "The reason"
        tensors = counted(len(most.tensors), "tensor")
        share = f"{percent(calibration.fp16_share)} of the work stays in FP16{cost}."
        yield "In FP16", f"{share} {which}, for {tensors}: {most.reason}."


def why_unmeasured(calibration: Calibration) -> str:
    return "the model does not run on the CPU" if calibration.samples else "no samples were given with --load-inputs"


def _scales(calibration: Calibration) -> str:
    where = " for Q/DQ nodes" if calibration.qdq else f" in {calibration.cache}" if calibration.cache else ""
    sources = ", ".join(f"{count:,} {source}" for source, count in calibration.sources.items() if count)
    said = [f"{counted(len(calibration.scales), 'scale')}{where}{': ' if sources else ''}{sources}."]
    steps = {
        f"equalised the channels of {counted(calibration.equalised, 'tensor')}": calibration.equalised,
        f"added {counted(calibration.rescaled, 'Scale layer')}": calibration.rescaled,
        f"gave {counted(calibration.copied, 'tensor')} more bits by copying channels": calibration.copied,
        f"approximated {calibration.coarse:,} of its norms and GELUs coarsely": calibration.coarse,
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
    said = [f"rms error {parts}" if parts else f"rms error {output.error:.1%} of its standard deviation"]
    if output.source_error is not None:
        said[0] += f" (the quantised original's: {output.source_error:.1%})"
    if output.agreement is not None:
        form = _AGREEMENTS.get(output.measure or "")
        agreement = form.format(percent(output.agreement)) if form else f"a cosine similarity of {output.agreement:.4f}"
        said.insert(0, f"taken to be {output.holds}, {agreement}")
    return f"{output.name}: {'; '.join(said)}."


def _advice(calibration: Calibration, emulation: Emulation) -> str:
    if calibration.max_error or emulation.limited_error <= _LARGE_ERROR:  # with a limit, the user has said what will do
        return ""
    samples = "" if emulation.held_out or emulation.stream else " Ten samples or more also let it tune the weights."
    return f"For a smaller error at the cost of a slower model, give --max-error.{samples}"
