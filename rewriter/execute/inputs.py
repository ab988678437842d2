"""Loads the user's input samples, or generates random ones."""

import itertools
import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from operators.ir import Array
from operators.ir.integers import ceil_div
from rewriter.errors import InputError
from rewriter.execute.backend import quiet_polygraphy
from rewriter.execute.decoding import is_picture
from rewriter.execute.generation import Generator
from rewriter.execute.pictures import PictureInput, Preprocessing
from rewriter.execute.recordings import is_recording, read_recordings
from rewriter.execute.samples import LazySamples, files_in
from rewriter.execute.screening import Screen
from rewriter.frontend import probe
from rewriter.frontend.feeds import Feed, InputShapes, InputSource, is_float
from rewriter.frontend.file import ModelFile
from rewriter.phrases import counted, sample
from rewriter.progress import progress

SUFFIXES = (".npz", ".npy", ".json")
_DEFAULT_PREPROCESSING = Preprocessing()
_MAX_NAMED = 5


def generate_inputs(file: ModelFile, seed: int = 0, input_shapes: InputShapes | None = None) -> list[Feed]:
    return Generator(file.proto, seed, input_shapes or {}).samples()


def load_inputs(
    source: InputSource,
    file: ModelFile,
    input_shapes: InputShapes | None = None,
    preprocessing: Preprocessing = _DEFAULT_PREPROCESSING,
) -> Sequence[Feed]:
    """Returns the samples from a file, a folder or memory, checked against the model. Files are read one at a time."""
    interface = _Interface(file, input_shapes or {})
    if not isinstance(source, str | os.PathLike):
        given = [source] if isinstance(source, Mapping) else list(source)
        if not given or not all(isinstance(feed, Mapping) for feed in given):
            raise InputError("load_inputs takes a path, a mapping from input names to arrays, or a list of those")
        try:
            feeds = [feed for arrays in given for feed in interface.feeds(arrays)]
        except ValueError as error:
            raise InputError(f"cannot use load_inputs: {error}") from error
        if preprocessing.for_scales:
            _screen([("load_inputs", feeds)], "load_inputs", interface)
        return feeds
    path = Path(source)
    if may_hold_pictures(path) or is_recording(path):
        samples = _in_folder(path, interface, preprocessing)
    else:
        feeds = _feeds_in(path, interface)
        if preprocessing.for_scales:
            _screen([(str(path), feeds)], str(path), interface)
        samples = LazySamples([len(feeds)], lambda _: feeds)
    if not samples:
        raise InputError(f"{path} holds no inputs: give pictures, recordings, .npz or .npy files, or Polygraphy's JSON")
    return samples


def may_hold_pictures(source: InputSource | None) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source)
    return path.is_dir() or (path.suffix.lower() not in SUFFIXES and is_picture(path))


def notices_of(feeds: Sequence[Feed] | None, preprocessing: Preprocessing) -> list[str]:
    """Returns notices that tell the user what was read, and which preprocessing options were ignored."""
    notices = [feeds.notice] if isinstance(feeds, LazySamples) and feeds.notice else []
    if feeds and preprocessing.is_asked_for and not isinstance(feeds, _Pictures):
        notices.append(
            "The arrays of --load-inputs are used as they are: --mean, --std, --bgr and --resize are for pictures."
        )
    return notices


def rests_on_a_guess(feeds: Sequence[Feed], preprocessing: Preprocessing) -> bool:
    """Returns whether the samples are pictures that were normalised in a way that nothing confirms."""
    is_pictures = isinstance(feeds, _Pictures)
    return is_pictures and not preprocessing.known_from and any(x.dtype != np.uint8 for x in feeds[0].values())


def to_json(feeds: Iterable[Feed]) -> bytes:
    """Returns the samples in the JSON format of `polygraphy run --load-inputs`."""
    from polygraphy.json import to_json as encode

    def storable(value: Any) -> Any:
        return value.astype(str) if isinstance(value, np.ndarray) and value.dtype == object else value

    return str(encode([{name: storable(value) for name, value in feed.items()} for feed in feeds])).encode()


def read_text(path: Path) -> str:
    """Returns a JSON file's text, decoded from UTF-8, UTF-16 or UTF-32, since editors and PowerShell vary."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), errors="surrogateescape")


class _Interface:
    """Adapts arrays to the model's input shapes and types, and rejects conversions that could change their meaning."""

    def __init__(self, file: ModelFile, input_shapes: InputShapes) -> None:
        self.types = {value.name: value.type for value in probe.free_inputs(file.proto)}
        self.shapes = {name: input_shapes.get(name, probe.declared_shape(kind)) for name, kind in self.types.items()}

    @property
    def takes_pictures(self) -> bool:
        """Whether an input has rows and columns. It decides for a folder that has both pictures and recordings."""
        return any(sum(size not in range(5) for size in shape[-3:]) > 1 for shape in self.shapes.values() if shape)

    def only_input(self, media: str) -> tuple[str, np.dtype[Any]]:
        if len(self.types) != 1:
            raise InputError(
                f"{media} feed a model with one input, and this has {len(self.types)}: "
                "give .npz files, or the other inputs to --set-input or --state"
            )
        ((name, kind),) = self.types.items()
        return name, helper.tensor_dtype_to_np_dtype(probe.tensor_type(kind).elem_type)

    def feeds(self, given: Mapping[str, Any]) -> list[Feed]:
        if len(self.types) == len(given) == 1:
            given = dict(zip(self.types, given.values(), strict=True))
        if missing := [name for name in self.types if name not in given]:
            held = ", ".join(map(repr, itertools.islice(given, 8))) if any(given) else "one array"
            raise ValueError(f"it holds {held} but not the input {missing[0]!r}: save an .npz keyed by input names")
        columns = {name: self.samples(name, given[name]) for name in self.types}
        counts = {len(column) for column in columns.values()}
        if len(counts - {1}) > 1:
            raise ValueError(f"its inputs hold different numbers of samples, {sorted(counts)}: save as many of each")
        count = max(counts - {1}, default=1)
        return [{name: column[i % len(column)] for name, column in columns.items()} for i in range(count)]

    def samples(self, name: str, value: Any) -> Sequence[Any]:
        if self.types[name].HasField("sequence_type"):
            return [[self.typed(name, np.asarray(item)) for item in value]]
        array, shape = self.typed(name, np.asarray(value)), self.shapes[name]
        if shape is None or probe.fits(array.shape, shape):
            return [array]
        if probe.fits(array.shape[1:], shape):  # a stack of samples
            return [array[index, ...] for index in range(len(array))]
        if probe.fits((1, *array.shape), shape):  # one sample without its batch axis
            return [array[np.newaxis]]
        batch = shape[0] if shape and array.ndim else 0
        if batch and isinstance(batch, int) and not len(array) % batch and probe.fits(array[:batch].shape, shape):
            return np.split(array, len(array) // batch)
        wanted = ", ".join(str(dim) or "?" for dim in shape)
        raise ValueError(f"{name!r} has shape {list(array.shape)}, but the model takes [{wanted}]: save that shape")

    def typed(self, name: str, array: Array) -> Array:
        dtype = helper.tensor_dtype_to_np_dtype(probe.tensor_type(self.types[name]).elem_type)
        if array.dtype == dtype or (array.dtype.kind == "U" and dtype.kind == "O"):
            return array.astype(dtype, copy=False)
        if array.dtype.kind == "V" and array.dtype.itemsize == dtype.itemsize:  # how NumPy saves bfloat16
            return array.view(dtype)
        if array.dtype.kind in "fiub" and dtype.kind != "O":
            with np.errstate(all="ignore"):
                cast = array.astype(dtype)
            if is_float(array) and is_float(cast) and np.array_equal(np.isfinite(array), np.isfinite(cast)):
                return cast
            # Integers for a float input are most likely pixels that were never normalised.
            if not is_float(array) and not is_float(cast) and np.array_equal(array, cast):
                return cast
        raise ValueError(f"{name!r} is {array.dtype}, but the model takes {dtype}: save the values that it is fed")


class _Pictures(LazySamples):
    """Samples that are batches of decoded images."""


def _in_folder(folder: Path, interface: _Interface, preprocessing: Preprocessing) -> LazySamples:
    """Returns a folder's arrays, or else its recordings or images. Beside those, arrays that do not fit are labels."""
    files = list(files_in(folder)) if folder.is_dir() else [folder]
    photos = [path for path in files if may_hold_pictures(path)]
    counts: dict[Path, int] = {}
    errors: dict[Path, InputError] = {}
    for path in (path for path in files if path.suffix.lower() in SUFFIXES):
        try:
            counts[path] = len(_feeds_in(path, interface))
        except InputError as error:
            errors[path] = error
    sounds = list(filter(is_recording, files))
    if sounds and not any(counts.values()) and not (photos and interface.takes_pictures):
        name, dtype = interface.only_input("recordings")
        shape = interface.shapes[name] or ()
        return read_recordings(sounds, len(files), name, shape, dtype, for_scales=preprocessing.for_scales)
    if photos and (not any(counts.values()) or preprocessing.is_asked_for):
        return _pictures(folder, photos, len(files), interface, preprocessing)
    # Skip unusable files that are JSON or in a separate folder, since those are often notes or labels.
    used = {path.parent for path in counts}
    for path, failure in errors.items():
        if not counts or (path.suffix.lower() != ".json" and path.parent in used):
            raise failure
    paths, unfit = list(counts), [str(path.relative_to(folder)) for path in errors]
    if preprocessing.for_scales:
        _screen(((str(path), _feeds_in(path, interface)) for path in paths), str(folder), interface)
    notice = f"Read {counted(len(paths), 'file')} of inputs in {folder}, and skipped {len(files) - len(paths):,}."
    notice += f" Not inputs of this model: {sample(unfit)}." if unfit else ""
    return LazySamples(list(counts.values()), lambda part: _feeds_in(paths[part], interface), notice)


def _screen(files: Iterable[tuple[str, Sequence[Feed]]], source: str, interface: _Interface) -> None:
    screen = Screen([name for name, shape in interface.shapes.items() if shape and isinstance(shape[0], str)])
    for file, feeds in files:
        for index, feed in enumerate(feeds):
            screen.add(feed, f"the sample at index {index} of {file}" if len(feeds) > 1 else file)
    screen.require_usable(source)


def _pictures(
    folder: Path, photos: Sequence[Path], files: int, interface: _Interface, preprocessing: Preprocessing
) -> _Pictures:
    name, dtype = interface.only_input("pictures")
    with _as_input_error(folder):
        reader = PictureInput.of(interface.shapes[name] or (), dtype, preprocessing)
    if preprocessing.for_scales and dtype != np.uint8:
        preprocessing.require_known("INT8 from pictures")
    readable, broken, screen = [], [], Screen()
    for index, path in enumerate(photos):
        progress("Reading pictures", index / len(photos))
        try:
            picture = reader.decode(path)
        except ValueError:
            broken.append(str(path))
            continue
        readable.append(path)
        if preprocessing.for_scales:  # as stored, since a border or unequal means would hide a blank picture
            pixels = np.atleast_3d(np.asarray(picture))[..., :3]
            screen.add({name: np.array([pixels.min(), pixels.max()]) / 255}, str(path))
    if not readable:
        raise InputError(f"cannot read {sample(broken)} as a picture: give whole pictures that Pillow reads")
    screen.require_usable(str(folder))

    def read(part: int) -> list[Feed]:
        with _as_input_error(readable[part * reader.batch]):
            return [{name: reader.read(readable[part * reader.batch :][: reader.batch])}]

    skipped = f" and skipped {counted(files - len(readable), 'file')}" if files > len(readable) else ""
    notice = f"Read {counted(len(readable), 'picture')}{skipped}: {reader}."
    more = ", ..." if len(broken) > _MAX_NAMED else ""
    notice += f" Broken: {', '.join(broken[:_MAX_NAMED])}{more}." if broken else ""
    return _Pictures([1] * ceil_div(len(readable), reader.batch), read, notice)


def _feeds_in(path: Path, interface: _Interface) -> list[Feed]:
    with _as_input_error(path):
        return [feed for given in _read(path) for feed in interface.feeds(given)]


@contextmanager
def _as_input_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read inputs from {path}: {error.strerror}; check the path") from error
    except ValueError as error:
        raise InputError(f"cannot use the inputs in {path}: {error}") from error


def _read(path: Path) -> list[Mapping[str, Any]]:
    """Returns the named arrays in a file. The format is detected from the content, not the suffix."""
    with path.open("rb") as stream:
        head = stream.read(6)
    if not head.startswith((b"PK", b"\x93NUMPY")):
        return _read_json(path)
    try:
        if head.startswith(b"PK"):
            with np.load(path, allow_pickle=False) as archive:
                content = dict(archive)
        else:
            content = {"": np.load(path, mmap_mode="r", allow_pickle=False)}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError("it is cut short or holds Python objects: save plain arrays with numpy.savez") from error
    if not all(isinstance(value, np.ndarray) for value in content.values()):
        raise ValueError("it is an archive, but not of NumPy arrays: save the inputs with numpy.savez")
    return [content]


def _read_json(path: Path) -> list[Mapping[str, Any]]:
    from polygraphy.json import from_json

    text = read_text(path)
    try:
        with quiet_polygraphy():
            content = from_json(text)
    except Exception as error:  # Polygraphy's decoders raise whatever a damaged payload leads to
        raise ValueError("it is not a whole .npz, .npy or Polygraphy JSON file: save it with numpy.savez") from error
    feeds = content if isinstance(content, list) else [content]
    if not all(isinstance(feed, dict) and all(map(_is_value, feed.values())) for feed in feeds):
        raise ValueError("it is JSON, but not a list of feeds: use what Polygraphy's --save-inputs writes")
    return feeds


def _is_value(value: object) -> bool:
    return all(isinstance(item, np.ndarray) for item in (value if isinstance(value, list) else [value]))
