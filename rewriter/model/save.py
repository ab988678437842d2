"""Writes files whole or not at all."""

import errno
import itertools
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

import onnx
from onnx import TensorProto

from rewriter.errors import InputError
from rewriter.model.file import ModelFile
from rewriter.model.protos import all_tensors, copy_fields
from rewriter.model.weights import SMALL, Span, byte_size, is_external

_LARGEST_EMBEDDED = 2**31 - 2**26  # bytes of weights; protobuf stops at 2 GiB, and the nodes need room too
_PAGE = 4096  # runtimes can map a weight into memory if it starts on a page


def save(file: ModelFile, path: str | os.PathLike[str]) -> None:
    write_together(model_files(file, Path(path)))


def model_files(file: ModelFile, path: Path) -> dict[Path, Iterable[bytes]]:
    """Weights go to PATH.data if some were external or if they do not fit in one file."""
    proto, files = file.proto, dict[Path, Iterable[bytes]]()
    if data := data_path(file, path):
        proto, files[data] = _split(file, data.name)
    return files | {path: [proto.SerializeToString(deterministic=True)]}


def write_atomically(path: str | os.PathLike[str], data: bytes | str) -> None:
    write_together({Path(path): [data.encode() if isinstance(data, str) else data]})


def write_together(files: dict[Path, Iterable[bytes]]) -> None:
    """Write each file under a temporary name, and put them in place only when all are complete."""
    staged: dict[Path, Path] = {}
    path = Path()
    try:
        with _stoppable():
            for path, chunks in files.items():
                check_writable(path)
                target = Path(os.path.realpath(path))  # a link stays a link
                if path.exists() and not path.is_file():  # such as /dev/null, which must not be replaced
                    with path.open("wb") as stream:
                        stream.writelines(chunks)
                    continue
                staged[target] = temporary = target.with_name(f".onnx-rewrite-{secrets.token_hex(8)}.tmp")
                with temporary.open("xb") as stream:
                    stream.writelines(chunks)
                    stream.flush()
                    os.fsync(stream.fileno())
                with suppress(OSError):
                    shutil.copymode(target, temporary)
        with _handling(signal.SIG_IGN):
            for path, temporary in staged.items():
                temporary.replace(path)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "free some disk space or choose another path" if full else "choose another path"
        raise InputError(f"cannot write {str(path)!r}: {error.strerror}; {remedy}") from error
    finally:
        for temporary in staged.values():
            with suppress(OSError):
                temporary.unlink()


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse a path that cannot become a file, so that a run can fail before its work rather than after."""
    path, name = Path(path), repr(str(path))
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises on a name that is too long)
        raise InputError(f"cannot write {name}: it is a folder; give the name of a file")
    if not os.path.isdir(path.parent):  # noqa: PTH112
        raise InputError(f"cannot write {name}: its folder does not exist; create it first")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):  # noqa: PTH110
        raise InputError(f"cannot write {name}: permission denied; choose another path")


@contextmanager
def _handling(handler: "signal._HANDLER", numbers: Iterable[int] = (signal.SIGINT, signal.SIGTERM)) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, handler) for n in numbers if is_main and signal.getsignal(n) is not None}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


@contextmanager
def _stoppable() -> Iterator[None]:
    """Make SIGTERM, with which CI cancels a job, unwind as Ctrl-C does."""

    def stop(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    with _handling(stop, [signal.SIGTERM] if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL else []):
        yield


def data_path(file: ModelFile, path: str | os.PathLike[str]) -> Path | None:
    """Where `save` puts the weights, if not in the model: PATH.data, unless an input that lives on has that file."""
    path, tensors = Path(path), list(all_tensors(file.proto))
    if not any(map(is_external, tensors)) and sum(map(byte_size, tensors)) <= _LARGEST_EMBEDDED:
        return None
    source = file.origin or file
    in_use: set[Path] = set()
    if source.path is not None and source.path.resolve() != path.resolve():
        in_use = {Span.of(t, source.folder).path for t in all_tensors(source.proto) if is_external(t)}
        in_use = {used.resolve() for used in (*in_use, source.path)}
    names = itertools.chain([f"{path.name}.data"], (f"{path.name}.{number}.data" for number in itertools.count(1)))
    candidates = (path.parent / name for name in names)
    return next(data for data in candidates if data.resolve() not in in_use and not data.is_symlink())


def _split(file: ModelFile, location: str) -> tuple[onnx.ModelProto, Iterator[bytes]]:
    """The model with its large weights pointing into one data file, and that file's bytes, read as they are needed."""
    proto = onnx.ModelProto()
    copy_fields(file.proto, proto, but=("graph",))
    copy_fields(file.proto.graph, proto.graph, but=("initializer",))
    for tensor in file.proto.graph.initializer:
        copy_fields(tensor, proto.graph.initializer.add(), but=("raw_data",) if byte_size(tensor) >= SMALL else ())

    parts: list[tuple[int, TensorProto]] = []
    end = 0
    for old, new in zip(all_tensors(file.proto), all_tensors(proto), strict=True):
        if is_external(old) or (old.HasField("raw_data") and not new.HasField("raw_data")):
            gap, length = -end % _PAGE, byte_size(old)
            new.data_location = TensorProto.EXTERNAL
            del new.external_data[:]
            for key, value in {"location": location, "offset": end + gap, "length": length}.items():
                new.external_data.add(key=key, value=str(value))
            parts.append((gap, old))
            end += gap + length

    def chunks() -> Iterator[bytes]:
        for gap, tensor in parts:
            yield bytes(gap)
            yield from Span.of(tensor, file.folder).chunks() if is_external(tensor) else [tensor.raw_data]

    return proto, chunks()


def refuse_reuse(option: str, path: str | PathLike[str], spare: Iterable[object]) -> None:
    """Refuse to write over one of the files in `spare`."""
    if Path(path).resolve() in {Path(item).resolve() for item in spare if isinstance(item, str | PathLike)}:
        raise InputError(f"{option} {path}: this run needs that file for something else. Choose another name.")
