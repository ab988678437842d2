"""A board file: the project file's keys for all models, and a [[model]] table for each."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from rewriter.errors import InputError
from rewriter.job import kinds
from rewriter.job.job import OPTIONS, Job
from rewriter.job.option import Option
from rewriter.job.project_file import keywords_of, overridden, read_table

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")  # it names files, and stands in shell scripts
_BOARD = ("target", "trt_version", "jetpack", "module", "dla_clock", "kit")
_ONE_FILE = ("deepstream", "save_emulation", "app")


def _share(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError
    return float(value)


def _keys(**own: kinds.Kind) -> dict[str, Option]:
    return {name: Option("", kind, "", "", key=name.replace("_", "-")) for name, kind in own.items()}


_TOP = _keys(gpu_reserved=kinds.Kind("a share from 0 to 1, such as 0.4", _share))
_SHARED = _keys(fps=kinds.POSITIVE, max_latency=kinds.POSITIVE)
_OWN = _keys(name=kinds.TEXT, input=kinds.PATH, dla_ms=kinds.POSITIVE, gpu_ms=kinds.POSITIVE, log=kinds.PATHS)


@dataclass(frozen=True, kw_only=True)
class Member:
    """One [[model]] table, with the keys at the top of the file."""

    name: str
    input: Path
    fps: float
    max_latency: float | None = None
    dla_ms: float | None = None
    gpu_ms: float | None = None
    log: tuple[Path, ...] = ()
    job: Job
    may_split: bool  # False if the file says `split = false`


@dataclass(frozen=True)
class BoardFile:
    path: Path
    job: Job  # the keys at the top
    gpu_reserved: float
    members: tuple[Member, ...]

    @property
    def files_read(self) -> list[object]:
        return [path for each in self.members for path in (each.input, *each.log, *each.job.files_read)]


def read_board(path: Path, given: Mapping[str, Any]) -> BoardFile:
    """Returns the validated file. The `given` keywords of `Job` win over its keys."""
    table = read_table(path, "board file")
    tables = table.pop("model", None)
    if not (isinstance(tables, list) and tables and all(isinstance(each, dict) for each in tables)):
        raise InputError(f"{path} names no model. Give each a [[model]] table with its name, input and fps.")
    if stray := next((key for key in table if key.replace("-", "_") in _OWN), None):
        raise InputError(f"{path}: {stray} belongs to one model. Move it into a [[model]] table.")
    given = {name: OPTIONS[name].convert(value) for name, value in given.items() if value is not None}
    top = keywords_of(table, path, OPTIONS | _TOP | _SHARED)
    reserved, shared = top.pop("gpu_reserved", 0.0), _taken(top, _SHARED)
    if tables[1:] and (single := next((name for name in _ONE_FILE if name in top), None)):
        raise InputError(f"{path}: {OPTIONS[single].key} names one model's file. Move it into a [[model]] table.")
    top = overridden(top, given, OPTIONS)
    job = _job(top, path, str(path))
    if job.target == "tensorrt":
        raise InputError(
            f"{path}: a plan distributes models over DLA's cores, so its target is dla-orin or dla-xavier."
        )
    common = {name: value for name, value in top.items() if name not in ("kit", "reports")}
    members = [_member(each, number, path, common, shared, given) for number, each in enumerate(tables, 1)]
    names = [member.name.lower() for member in members]  # some file systems ignore case
    if twice := next((member.name for member in members if names.count(member.name.lower()) > 1), None):
        raise InputError(f"{path}: two models have the name {twice!r}. Rename one.")
    return BoardFile(path, job, reserved, tuple(members))


def _member(
    table: Mapping[str, Any],
    number: int,
    path: Path,
    common: Mapping[str, Any],
    shared: Mapping[str, Any],
    given: Mapping[str, Any],
) -> Member:
    where = f"{path}, model {reprlib.repr(table['name']) if 'name' in table else number}"
    if "gpu-reserved" in table:
        raise InputError(f"{where}: gpu-reserved is for the whole board. Move it above the first [[model]].")
    try:
        keywords = keywords_of(table, path, OPTIONS | _SHARED | _OWN)
    except InputError as error:
        raise InputError(where + str(error).removeprefix(str(path))) from None
    own = dict(shared) | _taken(keywords, _SHARED | _OWN)
    if missing := [key for key in ("name", "input", "fps") if key not in own]:
        raise InputError(f"{where}: give its {' and '.join(missing)}.")
    if not _NAME.fullmatch(own["name"]):
        raise InputError(f"{where}: the name is also a file's, so use up to 64 letters, digits, _ and -.")
    if key := next((OPTIONS[name].key for name in _BOARD if name in keywords), None):
        raise InputError(f"{where}: {key} is for the whole board. Move it above the first [[model]].")
    keywords = overridden(common, keywords, OPTIONS)
    keywords = overridden(keywords, {name: value for name, value in given.items() if name in common}, OPTIONS)
    return Member(**own, job=_job(keywords, path, where), may_split=keywords.get("split") is not False)


def _taken(keywords: dict[str, Any], names: Mapping[str, Option]) -> dict[str, Any]:
    return {name: keywords.pop(name) for name in names if name in keywords}


def _job(keywords: Mapping[str, Any], path: Path, where: str) -> Job:
    try:
        return replace(Job.of(keywords), config=path)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
