"""The lines that --dla-io and --int8 add to a summary."""

from collections.abc import Iterator, Sequence

from rewriter.report import int8
from rewriter.results.deployment import Buffer, Interface
from rewriter.results.int8 import Calibration

_MOST_LINES, _WIDEST_LINE = 4, 240


def rows(interface: Interface | None, calibration: Calibration | None) -> list[tuple[str, str]]:
    """Each line with its heading."""
    return [*(_interface(interface) if interface else ()), *(int8.rows(calibration) if calibration else ())]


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
