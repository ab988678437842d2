"""The lines that --dla-io and --int8 add to a summary."""

from collections.abc import Iterator, Sequence

from rewriter.phrases import counted
from rewriter.results.deployment import Buffer, Calibration, Interface

_MOST_LINES, _MOST_LAYERS, _WIDEST_LINE = 4, 3, 240
_LARGE_ERROR = 0.1
_ON_LARGE_ERROR = "That is large: measure the task's accuracy. A tensor that you delete from the cache stays in FP16."


def rows(interface: Interface | None, calibration: Calibration | None) -> list[tuple[str, str]]:
    """Each line with its heading."""
    return [*(_interface(interface) if interface else ()), *(_calibration(calibration) if calibration else ())]


def _interface(interface: Interface) -> Iterator[tuple[str, str]]:
    for heading, buffers, code in (
        ("Inputs", interface.inputs, interface.input_code),
        ("Outputs", interface.outputs, interface.output_code),
    ):
        yield from ((heading, line) for line in (*_first([_buffer(each) for each in buffers]), *_first(code)))


def _first(lines: Sequence[str]) -> Iterator[str]:
    for line in lines[:_MOST_LINES]:
        yield line if len(line) <= _WIDEST_LINE else f"{line[:_WIDEST_LINE]}... (whole in a JSON --report)"
    if rest := len(lines[_MOST_LINES:]):
        yield f"... and {rest:,} more in a JSON --report"


def _buffer(buffer: Buffer) -> str:
    memory = f", stored {_spelled(buffer.memory_shape)}" if buffer.memory_shape else ""
    scale = f", scale {buffer.scale:.6g}" if buffer.scale else ""
    return f"{buffer.name} {_spelled(buffer.shape)}: {buffer.dtype} {buffer.format}{memory}{scale}"


def _spelled(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _calibration(calibration: Calibration) -> Iterator[tuple[str, str]]:
    sources = ", ".join(f"{count:,} {source}" for source, count in calibration.sources.items() if count)
    where = f" in {calibration.cache}" if calibration.cache else ""
    widened = f"; {calibration.widened:,} raised to equal a neighbour's" if calibration.widened else ""
    yield "INT8", f"{counted(len(calibration.scales), 'scale')}{where}{': ' * bool(sources)}{sources}{widened}."
    if emulation := calibration.emulation:
        data = counted(emulation.samples, "sample") if emulation.real_inputs else "a made-up input"
        for output in sorted(emulation.outputs, key=lambda output: -output.error)[:_MOST_LINES]:
            source = "" if output.source_error is None else f" (the Q/DQ model's: {output.source_error:.2%})"
            yield "INT8", f"Emulated on {data}, the error of {output.name} is {output.error:.2%} of its spread{source}."
        if layers := emulation.worst_layers[:_MOST_LAYERS]:
            yield "INT8", "Most is added by " + ", ".join(f"{each.layer} ({each.added:.1%})" for each in layers) + "."
        if any(output.error > _LARGE_ERROR for output in emulation.outputs):
            yield "INT8", _ON_LARGE_ERROR
    for kept in calibration.fp16:
        yield "In FP16", f"{counted(len(kept.tensors), 'tensor')}, from {kept.tensors[0]}: {kept.reason}."
