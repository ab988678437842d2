"""From the user's options to a target."""

from typing import TypeAlias

from rewriter.errors import InputError
from rewriter.targets.chips import CHIPS
from rewriter.targets.dla import DlaTarget
from rewriter.targets.tensorrt import TensorRtTarget
from rewriter.targets.version import Version

Target: TypeAlias = DlaTarget | TensorRtTarget

_DEFAULT_VERSIONS = {name: str(chip.default_version) for name, chip in CHIPS.items()} | {"tensorrt": "10.3"}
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
