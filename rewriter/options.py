"""The options of a run, as one object."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from typing import Any, TypeAlias

from rewriter.errors import InputError

StrPath: TypeAlias = str | PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `rewrite` and `check`, which say what each means."""

    target: str = "dla-orin"
    trt_version: str | None = None
    jetpack: str | None = None
    module: str | None = None
    dla_clock: float | None = None
    max_ms: float | None = None
    max_loadables: int | None = None
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    set_inputs: Mapping[str, Any] = field(default_factory=dict)
    split: bool = False
    dla_core: int | None = None
    exact: bool = False
    all_dla: bool = False
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    operators: Sequence[StrPath | type] = ()
    load_inputs: StrPath | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    bgr: bool = False
    resize: str | None = None
    dla_io: bool = False
    states: Mapping[str, str] = field(default_factory=dict)
    standalone: bool = False
    deepstream: StrPath | None = None
    fp16: bool = False
    int8: bool = False
    calib: StrPath | None = None
    tune: bool = False
    max_error: float | None = None
    keep_fp16: Sequence[str] = ()
    qdq: bool = False
    save_emulation: StrPath | None = None
    strict: bool = False
    verify: bool = True
    backends: Sequence[str] = ()
    build: bool = False
    kit: StrPath | None = None
    reports: Sequence[StrPath] = ()

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Options:
        """From a public function's arguments. None means the default, and one value stands for a list of one."""
        given: dict[str, Any] = {
            option.name: _as_tuple(value) if option.default == () else value
            for option in fields(cls)
            if (value := keywords.get(option.name)) is not None
        }
        return cls(**given)._with_implied()

    def _with_implied(self) -> Options:
        if self.backends and not self.verify:
            raise InputError("--backend says where to compare, and --no-verify says not to. Give only one.")
        if self.max_error is not None and not 0 < self.max_error < math.inf:
            raise InputError(f"--max-error {self.max_error} is no limit: give a share above 0, such as 0.1.")
        for_int8 = self.calib, self.tune, self.max_error, self.keep_fp16, self.qdq, self.save_emulation
        for keyword in ("set_inputs", "states"):
            if not isinstance(getattr(self, keyword), Mapping):
                raise InputError(f"{keyword} takes a mapping, keyed by the names of tensors.")
        if self.deepstream is not None and (own := self.for_own_buffers):
            raise InputError(f"{own} is for an application with its own buffers, and --deepstream is not. Give one.")
        return replace(self, int8=self.int8 or any(for_int8), dla_io=bool(self.for_own_buffers))

    @property
    def for_own_buffers(self) -> str:
        """The option that asks for DLA's own inputs and outputs, if any."""
        return "--standalone" if self.standalone else "--state" if self.states else "--dla-io" * bool(self.dla_io)

    @property
    def lifts_budget(self) -> bool:
        return self.all_dla or self.strict

    @property
    def files_read(self) -> tuple[object, ...]:
        """What no file of this run may be written over."""
        return self.load_inputs, self.calib, *self.operators, *self.set_inputs.values()


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
