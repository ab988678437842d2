"""Reads WAV and FLAC files as samples: consecutive frames of the input's length, in -1..1."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from operators.ir import Array
from rewriter.errors import InputError
from rewriter.execute.samples import LazySamples, RefusedSamplesError
from rewriter.execute.screening import Screen
from rewriter.frontend.feeds import Feed
from rewriter.phrases import counted, sample
from rewriter.progress import progress

_SUFFIXES = (".wav", ".flac")
_VALUES_AT_ONCE = 2**18  # so that memory does not grow with a recording
_LOUDEST = 4  # a file of floats may overshoot full scale a little; beyond this it is in other units
_AS_ARRAYS = "give the values that the model is fed as arrays"


class NoAudioError(InputError):
    """An input has a type or a shape that the recordings do not fill."""


class Recordings(LazySamples):
    """Samples that are frames of sound."""

    starts: frozenset[int]  # the first sample of each file


def is_recording(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


class _File(NamedTuple):
    path: Path
    rate: int
    channels: int
    length: int
    span: tuple[float, float]


@dataclass(frozen=True)
class _AudioInput:
    """A model input that takes sound. Time is its longest axis."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    time: int  # an axis

    @classmethod
    def of(cls, name: str, declared: Sequence[int | str], dtype: np.dtype[Any]) -> _AudioInput:
        sizes = [1 if axis == 0 and declared[1:] and isinstance(d, str) else d for axis, d in enumerate(declared)]
        shape = tuple(size for size in sizes if isinstance(size, int))
        if len(shape) < len(sizes):
            raise NoAudioError(f"recordings are cut to the length of {name!r}, which is dynamic: give --input-shape")
        time = max(range(len(shape)), key=lambda axis: (shape[axis], axis), default=0)
        others = [size for axis, size in enumerate(shape) if axis not in (0, time) and size > 1]
        if dtype.kind != "f" or not shape or 0 in shape or others[1:]:
            raise NoAudioError(f"the model takes {dtype} {list(shape)}, which is no waveform: {_AS_ARRAYS}")
        return cls(shape, dtype, time)

    @property
    def batch(self) -> int:
        return self.shape[0] if self.time else 1

    @property
    def length(self) -> int:
        return self.shape[self.time]

    @property
    def channels(self) -> int:
        return math.prod(self.shape) // self.batch // self.length

    def steps(self, file: _File) -> int:
        """A rest that fills no step is dropped, unless it is all that there is."""
        return max(file.length // (self.batch * self.length), 1)

    def read(self, file: _File, steps: range) -> Array:
        """Returns these steps. Each row of a batch goes through its own stretch of the file, as a stream does."""
        rows = []
        with _opened(file.path) as sound:
            for row in range(self.batch):
                sound.seek(min((row * self.steps(file) + steps.start) * self.length, file.length - 1))
                rows.append(sound.read(len(steps) * self.length, "float32", always_2d=True, fill_value=0))
        frames = np.reshape(rows, (self.batch, len(steps), self.length, file.channels)).swapaxes(0, 1)
        frames = frames.mean(-1, keepdims=True) if self.channels < file.channels else frames
        frames = frames if math.prod(self.shape[self.time + 1 :]) > 1 else frames.swapaxes(2, 3)
        return np.ascontiguousarray(frames, self.dtype).reshape(len(steps), *self.shape)


def read_recordings(
    paths: Sequence[Path], files: int, name: str, shape: Sequence[int | str], dtype: np.dtype[Any], *, for_scales: bool
) -> Recordings:
    """Returns the frames for the input `name`. `files` counts all that the folder holds."""
    target, (found, broken) = _AudioInput.of(name, shape, dtype), _surveyed(paths)
    if not found:
        raise RefusedSamplesError(f"cannot read {sample(broken)} as a recording: give whole WAV or FLAC files")
    rates = {file.rate: file.path for file in reversed(found)}
    if len(rates) > 1:
        listed = ", ".join(f"{rate} Hz in {path}" for rate, path in sorted(rates.items())[:3])
        raise RefusedSamplesError(f"the recordings differ in sampling rate ({listed}): resample all to the model's")
    if loud := next((file for file in found if max(map(abs, file.span)) > _LOUDEST), None):
        raise RefusedSamplesError(
            f"{loud.path} holds floats up to {max(map(abs, loud.span)):g}, and sound is in -1..1: "
            f"scale it to that, or {_AS_ARRAYS}"
        )
    if unfit := next((file for file in found if target.channels not in (1, file.channels)), None):
        raise NoAudioError(
            f"{unfit.path} has {counted(unfit.channels, 'channel')}, and {name!r} of shape {list(target.shape)} would "
            f"need {target.channels}. If it takes features such as a spectrogram, {_AS_ARRAYS}."
        )
    if for_scales:  # as one sample, since a loud recording among quiet ones is no mistake
        screen = Screen()
        screen.add({name: np.array([file.span for file in found])}, str(found[0].path))
        screen.require_usable(sample([str(file.path) for file in found]))

    parts, starts, total = list[tuple[_File, range]](), set[int](), 0
    at_once = max(_VALUES_AT_ONCE // math.prod(target.shape), 1)
    for file in found:
        steps = range(target.steps(file))
        parts += ((file, steps[first : first + at_once]) for first in steps[::at_once])
        starts.add(total)
        total += len(steps)

    def read(part: int) -> list[Feed]:
        try:
            return [{name: frame} for frame in target.read(*parts[part])]
        except ValueError as error:
            raise InputError(f"cannot read {parts[part][0].path} any more: leave it alone during the run") from error

    notice = (
        f"Read {counted(len(found), 'recording')} at {found[0].rate} Hz and skipped "
        f"{counted(files - len(found), 'file')}: {counted(total * target.batch, 'frame')} of {target.length} values, "
        f"scaled to -1..1{', and mixed to mono' if any(file.channels > target.channels for file in found) else ''}."
    )
    notice += f" Broken: {sample(broken)}." if broken else ""
    recordings = Recordings([len(steps) for _, steps in parts], read, notice)
    recordings.starts = frozenset(starts)
    return recordings


def _surveyed(paths: Sequence[Path]) -> tuple[list[_File], list[str]]:
    """Returns the files that decode to their end, and the names of the others."""
    found, broken = [], []
    for index, path in enumerate(paths):
        progress("Reading recordings", index / len(paths))
        try:
            with _opened(path) as sound:
                length, extremes = 0, list[float]()
                while len(block := sound.read(_VALUES_AT_ONCE, "float32")):
                    length, extremes = length + len(block), [*extremes, float(block.min()), float(block.max())]
                if not length or not np.isfinite(extremes).all():
                    raise ValueError
                found.append(_File(path, sound.samplerate, sound.channels, length, (min(extremes), max(extremes))))
        except ValueError:
            broken.append(str(path))
    return found, broken


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Yields the open file. Raises ValueError if it is corrupt."""
    try:
        import soundfile
    except (ImportError, OSError) as error:  # the latter if its C library is missing
        raise RefusedSamplesError(f"recordings need soundfile ({error}): run `pip install soundfile`") from error
    try:
        with soundfile.SoundFile(str(path) if os.name == "nt" else os.fsencode(path)) as sound:
            yield sound
    except soundfile.SoundFileError as error:
        raise ValueError(str(error)) from error
