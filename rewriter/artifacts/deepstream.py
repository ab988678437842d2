"""--deepstream: writes nvinfer's `[property]` group, or updates the user's. Not run on hardware."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import NamedTuple, TypeAlias

import numpy as np

from rewriter.artifacts import command, ownership
from rewriter.artifacts.key_file import KeyFile, escaped
from rewriter.errors import InputError
from rewriter.intake.frames import Frames
from rewriter.job import Job
from rewriter.lower.engines import engines
from rewriter.lower.program import Program
from rewriter.phrases import sample
from rewriter.results.deployment import DeepStream
from rewriter.targets.engine_spec import EngineSpec, NetworkMode
from rewriter.targets.placement import layer_name
from rewriter.writing import real

Keys: TypeAlias = dict[str, object]  # None removes a key

_GROUP = "property"
_BUILD = "# onnx-rewrite updates the keys for the model and its build, and keeps the others. Build: "
_LETTERBOX = ", letterbox"  # follows the build's hash if the padding keys are ours
_DETECTOR, _CLASSIFIER, _RAW_TENSORS = 0, 1, 100  # nvinfer's network-type
_OF_THE_USER = ("gie-unique-id", "network-type", "output-tensor-meta")  # written only if they are absent
# These make nvinfer build from another file than onnx-file, or in another way.
_OF_ANOTHER_BUILD = (
    *("model-file", "proto-file", "uff-file", "uff-input-blob-name", "uff-input-dims", "uff-input-order"),
    *("tlt-encoded-model", "custom-network-config", "engine-create-func-name"),
    *("input-dims", "force-implicit-batch-dim", "strongly-typed"),
)


class Config(NamedTuple):
    data: bytes
    summary: DeepStream
    notices: list[str]


def check_existing(path: Path, job: Job) -> None:
    """Raises InputError if the file cannot be updated, or if our defaults would replace its preprocessing."""
    if path.suffix.lower() in (".yml", ".yaml"):
        raise InputError(f"--deepstream {path}: nvinfer would read it as YAML, which is not written. End it in .txt.")
    old = KeyFile.read(path)
    if _GROUP not in old.groups and (others := [name for name in old.groups if not name.startswith("class-attrs")]):
        raise InputError(f"{path} has [{others[0]}] but no [{_GROUP}]. Give nvinfer's own config, or a new name.")
    if job.mean or job.std:
        return
    keys = old.values(_GROUP)
    try:
        scale = float(keys.get("net-scale-factor", 1 / 255))
        offsets = [float(word) for word in keys.get("offsets", "").split(";") if word.strip()] or [0]
        mean, std = ",".join(f"{offset / 255:.6g}" for offset in offsets), 1 / (255 * scale)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{path} has no valid net-scale-factor or offsets. Give --mean and --std.") from None
    is_bgr = keys.get("model-color-format") == "1"
    if any(offsets) or abs(std - 1) > 1e-3 or (is_bgr and not job.bgr) or "mean-file" in keys:
        same = "" if "mean-file" in keys else f": --mean {mean} --std {std:.6g}{' --bgr' if is_bgr else ''} keeps it"
        raise InputError(f"{path} has preprocessing that the defaults would replace. Give --mean and --std{same}.")


def config(frames: Frames, program: Program, model: Path, model_digest: str) -> Config:
    """Returns the config for the program that is written to `model`. Raises InputError if it leads to an old engine."""
    assert program.job.deepstream is not None
    path, engine = Path(program.job.deepstream), engines(program)["core"]
    old, built = KeyFile.read(path), command.built_path(model, engine)
    present, pins = old.values(_GROUP), _pins(program, engine)
    build = ownership.digest([f"{model_digest} {built.name} {engine.version} {pins!r}".encode(errors="replace")])[:16]
    if os.path.exists(built) and not old.comment(_BUILD + build):  # noqa: PTH110
        raise InputError(f"{built} may be of an earlier model, and nvinfer would run it unchecked. Delete it.")

    keys = _of_build(engine, model, pins, real(path).parent) | _of_pictures(frames)
    is_letterbox = program.job.resize == "letterbox"
    if program.job.resize or old.comment(_BUILD).endswith(_LETTERBOX):
        keys |= dict.fromkeys(("maintain-aspect-ratio", "symmetric-padding"), 1 if is_letterbox else None)
    outputs = [_list_item(y.name) for y in program.core.outputs]
    if not {name for name in present.get("output-blob-names", "").split(";") if name} <= {*outputs}:
        keys["output-blob-names"] = ";".join(outputs)
    formats = [entry for entry in present.get("output-io-formats", "").split(";") if entry]
    if formats != (current := [entry for entry in formats if entry.rsplit(":", 2)[0] in outputs]):
        keys["output-io-formats"] = ";".join(current) or None
    keys |= {key: value for key, value in _of_application(present).items() if key not in present}

    changes = {key: None if value is None else str(value) for key, value in keys.items()}
    data = old.updated(_GROUP, changes, {_BUILD: build + (_LETTERBOX if is_letterbox else "")})
    properties = {key: value for key, value in changes.items() if value is not None}
    properties |= {key: present[key] for key in _OF_THE_USER if key in present}
    summary = DeepStream(file=str(program.job.deepstream), properties=properties, gains=frames.gains)
    notices = list(_notices(program, engine, pins))
    if any(not entry.endswith(":fp32:chw") for entry in current):
        notices.append("Let nvinfer build the engine: the trtexec command does not follow your output-io-formats.")
    return Config(data, summary, notices)


def _pins(program: Program, engine: EngineSpec) -> dict[str, str]:
    """Returns the precision of each layer that stays on the GPU."""
    by_api = map(layer_name, program.placement.pin_by_api if program.placement else ())
    return dict.fromkeys((*engine.pinned, *by_api), "fp16") | dict.fromkeys(engine.float32, "fp32")


def _of_build(engine: EngineSpec, model: Path, pins: Mapping[str, str], folder: Path) -> Keys:
    assert engine.nvinfer
    entries = [f"{_list_item(name)}:{precision}:gpu" for name, precision in pins.items() if _is_writable(name)]
    return {
        "onnx-file": _relative(model, folder),
        "model-engine-file": _relative(command.built_path(model, engine), folder),
        "int8-calib-file": _relative(command.beside(model, ".cache"), folder) if engine.cache else None,
        "network-mode": engine.nvinfer.mode.value,
        "enable-dla": None if engine.dla_core is None else 1,
        "use-dla-core": engine.dla_core,
        "layer-device-precision": ";".join(entries) or None,
        "batch-size": engine.nvinfer.batch,
    } | dict.fromkeys(_OF_ANOTHER_BUILD)


def _of_pictures(frames: Frames) -> Keys:
    picture, steps = frames.picture, frames.picture.preprocessing
    return {
        "infer-dims": f"{picture.channels};{picture.height};{picture.width}",
        "network-input-order": int(picture.layout == "NHWC"),
        "model-color-format": 2 if picture.channels == 1 else int(steps.bgr),
        "net-scale-factor": f"{1 / (255 * frames.deviation):.9g}",
        "offsets": ";".join(f"{255 * mean:.9g}" for mean in np.broadcast_to(steps.mean, picture.channels)),
        "mean-file": None,
    }


def _of_application(present: Mapping[str, str]) -> Keys:
    """Returns defaults for the keys that are the user's. A config with a parser keeps the type that it implied."""
    keys: Keys = {"gie-unique-id": 1}
    if "network-type" in present:
        return keys
    if present.get("is-classifier") == "1":
        return keys | {"network-type": _CLASSIFIER}
    if "parse-bbox-func-name" in present or "num-detected-classes" in present:
        return keys | {"network-type": _DETECTOR}
    return keys | {"network-type": _RAW_TENSORS, "output-tensor-meta": 1}


def _notices(program: Program, engine: EngineSpec, pins: Mapping[str, str]) -> Iterator[str]:
    assert engine.nvinfer
    if unwritable := [name for name in pins if not _is_writable(name)]:
        yield f"{program.job.deepstream} cannot hold the name of {sample(unwritable)}, so nvinfer does not pin it."
    if program.job.resize == "crop":
        yield "nvinfer stretches a frame and does not crop it: crop earlier in the pipeline."
    if engine.nvinfer.mode == NetworkMode.INT8 and program.scales and program.scales.fp16 and engine.cache:
        yield "Build the engine with trtexec: this nvinfer may not allow FP16 beside INT8."
    if engine.float32:
        yield "Build the engine with trtexec: nvinfer takes the float32 layers only as a hint."


def _is_writable(name: str) -> bool:
    return escaped(name).isprintable()


def _list_item(name: str) -> str:
    return escaped(name).replace(";", "\\;")


def _relative(file: PurePath, folder: Path) -> str:
    """Returns the path relative to `folder`, since nvinfer resolves paths from the config's real folder."""
    return escaped(PurePath(os.path.relpath(real(file.parent) / file.name, folder)).as_posix())
