"""From the user's options to a target."""

import math
import re
from dataclasses import replace
from typing import TypeAlias

from rewriter.errors import InputError
from rewriter.options import Options
from rewriter.targets.chips import CHIPS
from rewriter.targets.dla import DlaTarget
from rewriter.targets.tensorrt import TensorRtTarget
from rewriter.targets.version import Version

Target: TypeAlias = DlaTarget | TensorRtTarget

_DEFAULT_VERSIONS = {name: str(chip.default_version) for name, chip in CHIPS.items()} | {"tensorrt": "10.3"}
_CORES = 2
_WITHOUT_JETSON_DLA = {
    **{(11, minor): "has no DLA" for minor in range(4)},
    (11, 5): "has no DLA on Jetson or DRIVE",
}


def select_target(name: str, trt_version: str | None = None, jetpack: str | None = None, exporter: str = "") -> Target:
    if name not in _DEFAULT_VERSIONS:
        raise InputError(f"there is no target {name!r}. Choose one of {', '.join(_DEFAULT_VERSIONS)}.")
    if trt_version and jetpack:
        raise InputError("--trt-version and --jetpack both say which TensorRT the board has. Give only one.")
    version = Version.of_jetpack(jetpack) if jetpack else Version.parse(trt_version or _DEFAULT_VERSIONS[name])
    if name == "tensorrt":
        return TensorRtTarget(version, exporter)
    if lack := _WITHOUT_JETSON_DLA.get((version.major, version.minor)):
        raise InputError(
            f"TensorRT {version} {lack}. Use 10.x or 11.4.1 on the board, or --target tensorrt to run on the GPU."
        )
    return DlaTarget(name, version, exporter=exporter)


def target_of(options: Options, exporter: str = "") -> Target:
    """The target, with the board's clock and the user's limit on loadables."""
    target = select_target(options.target, options.trt_version, options.jetpack, exporter)
    numbers = {"--dla-clock": options.dla_clock, "--max-ms": options.max_ms, "--max-loadables": options.max_loadables}
    for flag, value in numbers.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{flag} is {value}. Give a number above 0.")
    if not isinstance(target, DlaTarget):
        others = {"--module": options.module, "--dla-core": options.dla_core, "--split": options.split or None}
        others[options.for_own_buffers] = options.dla_io or None
        if given := [flag for flag, value in (*numbers.items(), *others.items()) if value is not None]:
            raise InputError(f"{given[0]} is for DLA. Drop it, or give --target dla-orin or dla-xavier.")
        return target
    if options.dla_core not in (None, *range(_CORES)):
        raise InputError(
            f"there is no --dla-core {options.dla_core}: {target.chip.title} has at most the cores 0 and 1."
        )
    if options.module and options.dla_clock:
        raise InputError("--module and --dla-clock both say how fast DLA runs. Give only one.")
    mhz = _clock_of(options.module, target) if options.module else options.dla_clock or target.speed.mhz
    target.speed = replace(target.speed, mhz=mhz)
    if options.max_loadables:
        target.limits = replace(target.limits, loadables=min(options.max_loadables, target.limits.loadables))
    return target


def _clock_of(module: str, target: DlaTarget) -> float:
    name = re.sub(r"[\s_]+", "-", module.lower())
    if name in target.chip.modules:
        return target.chip.modules[name]
    if other := next((chip for chip in CHIPS if name in CHIPS[chip].modules), None):
        raise InputError(f"--module {module} has another DLA than {target.name}. Give --target {other} too.")
    raise InputError(
        f"there is no --module {module!r}. Choose one of {', '.join(target.chip.modules)}, or give --dla-clock."
    )
