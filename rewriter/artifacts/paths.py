"""Where a run may write: the names of its files, those that it must spare, and those that an earlier run left."""

import glob
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from rewriter.artifacts import app, command, deepstream, header, kit, ownership
from rewriter.errors import InputError
from rewriter.frontend.stored import weight_files, with_weights
from rewriter.job import Job, StrPath
from rewriter.lower.parts import Role
from rewriter.targets import cache
from rewriter.targets.select import target_of
from rewriter.writing import check_writable, is_among, refuse_overwrite

_SIDES: tuple[Role, ...] = ("head", "tail")


def path_of(role: Role, output: PurePath) -> PurePath:
    return output if role == "core" else output.with_name(f"{output.name.removesuffix('.onnx')}.{role}.onnx")


def cache_path(output: Path) -> Path:
    return Path(command.beside(output, ".cache"))


def header_path(output: Path) -> Path:
    return Path(command.beside(output, ".h"))


def script_path(model: Path) -> Path:
    return Path(command.beside(model, ".build.sh"))


@dataclass(frozen=True)
class Paths:
    """The paths of one run, checked before its work starts."""

    output: Path | None
    read: list[object]  # what the run reads, which it neither replaces nor removes, except that OUT may be IN
    named: list[object]  # what the user named for it to write
    kit_folder: StrPath | None
    own_weights: list[Path]  # if OUT is IN, the weights that we wrote for it, which are replaced together with it

    @classmethod
    def of(cls, source: object, output: StrPath | None, job: Job) -> "Paths":
        """Raises InputError if a path is not writable, clashes with another, or is certain to be the user's."""
        if output is None and job.deepstream is not None:
            raise InputError("--deepstream names the model's file, so it needs OUT. Give one.")
        if output is None and job.app is not None:
            raise InputError("--app writes a program for the model's file, so it needs OUT. Give one.")
        read, out = [*job.files_read, *weight_files(source)], None if output is None else Path(output)
        if out is not None:
            refuse_overwrite("OUT", out, read)
            check_writable(out)
        read.append(source)
        named = [("--save-emulation", job.save_emulation), ("--deepstream", job.deepstream)]
        named += [("--report", path) for path in dict.fromkeys(map(Path, job.reports))]
        written: list[StrPath] = [] if out is None else [out]
        for option, path in (*(_implied(out, job) if out else ()), *named):
            if path is not None:
                refuse_overwrite(option, path, [*read, *written])
                check_writable(path)
                written.append(path)
        if job.app == "":  # as from a shell variable that is not set
            raise InputError("--app has an empty name. Name a folder, or give . for this one.")
        if job.app is not None:
            app.check_folder(Path(job.app), [*read, *written], written)
            written += app.paths_in(Path(job.app))
        if job.kit is not None:
            kit.require_empty(Path(job.kit))
            kit.refuse_clash(Path(job.kit), written)
        if job.deepstream is not None:
            deepstream.check_existing(Path(job.deepstream), job)
        own_weights = []
        if out is not None:
            _refuse_foreign_text(out, job)
            if is_among(out, [source]):  # a head and a tail are then part of the input, and could not be made again
                own_weights, sides = _our_weights(out), _our_sides(out).values()
                read += [*with_weights(*sides), *map(script_path, sides)]
        return cls(out, read, [out, *(path for _, path in named)], job.kit, own_weights)

    def weights_for(self, model: Path) -> Path:
        """Returns MODEL.data, or a numbered name if that is a symlink or the input keeps its own weights there."""
        if model == self.output and self.own_weights:
            return self.own_weights[0]
        names = itertools.chain([f"{model.name}.data"], (f"{model.name}.{n}.data" for n in itertools.count(1)))
        candidates = (model.parent / name for name in names)
        return next(data for data in candidates if not (is_among(data, self.read) or os.path.islink(data)))  # noqa: PTH114

    def claim(self, path: Path, written: list[Path]) -> None:
        """Raises InputError unless a companion file can have this path to itself."""
        read = [] if path in self.own_weights else self.read
        refuse_overwrite("OUT comes with", path, [*read, *self.named, *written])
        if self.kit_folder is not None:
            kit.refuse_clash(Path(self.kit_folder), [path])

    def earlier(self) -> list[Path]:
        """Returns the files beside OUT that an earlier run wrote, and that nobody has changed since."""
        if (out := self.output) is None:
            return []
        sides = _our_sides(out)
        found = [*sides.values(), *(data for model in (out, *sides.values()) for data in _our_weights(model))]
        if _is_our_cache(out):
            found.append(cache_path(out))
        if ownership.is_sealed(header_path(out), header.MARK):
            found.append(header_path(out))
        # The script of a head or a tail that is not ours stays with it.
        others = {role: Path(path_of(role, out)) for role in _SIDES}
        models = [out, *(path for role, path in others.items() if role in sides or not os.path.exists(path))]  # noqa: PTH110
        return found + [path for path in map(script_path, models) if ownership.is_sealed(path, command.MARK)]


def not_ours(path: Path) -> InputError:
    return InputError(
        f"{path} would be overwritten, and nothing shows that onnx-rewrite wrote it as it is. "
        "Move it away, or choose another OUT."
    )


def _implied(output: Path, job: Job) -> Iterator[tuple[str, Path]]:
    """Yields the companion files that the options ask for, each with the start of a message."""
    if job.int8 and not job.qdq:
        yield "--int8 would write", cache_path(output)
    if job.split:
        yield from (("--split would write", Path(path_of(role, output))) for role in _SIDES)
    if job.standalone:
        yield "--standalone would write", header_path(output)


def _refuse_foreign_text(output: Path, job: Job) -> None:
    """Raises InputError for a header or a cache that is not ours, and that cannot equal the one to be written."""
    path = header_path(output)
    if job.standalone and os.path.exists(path) and not ownership.is_sealed(path, header.MARK):  # noqa: PTH110
        raise not_ours(path)
    path = cache_path(output)
    if job.int8 and not job.qdq and os.path.exists(path):  # noqa: PTH110
        may_be_equal = ownership.starts_with(path, cache.render({}, target_of(job).version))
        if not (may_be_equal or _is_our_cache(output)):
            raise not_ours(path)


def _is_recorded(path: Path, kind: str, model: Path) -> bool:
    return os.path.exists(path) and ownership.has_digest(path, ownership.recorded(model, kind))  # noqa: PTH110


def _is_our_cache(output: Path) -> bool:
    return _is_recorded(cache_path(output), "cache", output)


def _our_sides(output: Path) -> dict[Role, Path]:
    paths = {role: Path(path_of(role, output)) for role in _SIDES}
    return {role: path for role, path in paths.items() if _is_recorded(path, role, output)}


def _our_weights(model: Path) -> list[Path]:
    """Returns the model's weights if we wrote them under its name. A copied model still shares the original's."""
    named = set(model.parent.glob(f"{glob.escape(model.name)}*.data"))
    if not named:  # the usual case, in which a large model need not be read
        return []
    return [path for path in weight_files(model) if path in named and _is_recorded(path, "weights", model)]
