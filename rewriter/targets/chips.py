"""The chip table: every number that differs, or could differ, from one DLA to another."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from operators.base import Limits
from rewriter.targets.version import Version


@dataclass(frozen=True, kw_only=True)
class MacArray:
    """The convolution core at one precision. It computes whole blocks, so a partial block costs a full one."""

    macs: float  # multiply-accumulates per cycle
    inputs: int  # input channels per block
    outputs: int
    pixels: int  # pixels of one row per block
    sparse_gain: float = 1  # how many times faster it takes weights that are pruned 2:4


@dataclass(frozen=True, kw_only=True)
class Speed:
    """The parameters of the time estimate. docs/speed.md says how each was found."""

    mhz: float  # the clock
    int8: MacArray
    fp16: MacArray
    stream_bytes: float  # bytes per cycle through the element-wise and pooling units
    silu_factor: float  # how many times longer they take in a pass with x * sigmoid(x)
    dram_gb_per_s: float
    pass_ms: float  # the setup time of one hardware pass
    slice_ms: float  # the same for a Slice
    loadable_ms: float
    trip_ms: float  # the extra time for a loadable that exchanges data with the GPU
    reformat_ns: float  # the reformat time per value exchanged
    softmax_cycles: float  # cycles per value
    transpose_cycles: float


@dataclass(frozen=True, kw_only=True)
class GpuSpeed:
    """The parameters of the GPU's time estimate, which scripts/fit_speed.py fits."""

    kernel_cycles: float  # the fixed time of one kernel
    fp16_macs: float  # multiply-accumulates per cycle on one SM's tensor cores
    int8_macs: float
    plain_macs: float  # the same for a depthwise Conv
    dram_share: float  # how much of the memory's peak rate a kernel gets


@dataclass(frozen=True)
class Module:
    """A module in one power mode."""

    product: str  # the same for all its power modes
    dla_mhz: float
    gpu_sms: int
    gpu_mhz: float
    dram_gb_per_s: float  # the peak
    dla_cores: int = 2


@dataclass(frozen=True, kw_only=True)
class Chip:
    title: str
    default_version: Version
    last_version: Version | None  # the last TensorRT release for the chip's boards, if they get no more
    limits: Limits  # under TensorRT 10.3
    speed: Speed
    gpu: GpuSpeed
    modules: Mapping[str, Module]  # the first is the default

    def limits_under(self, version: Version) -> Limits:
        limits = self.limits
        if version < Version(8, 6, 12):
            limits = replace(limits, reduce_max=False)
        if version < Version(10):
            limits = replace(limits, reshape_beside_slice=False)
        if not Version(10) <= version < Version(10, 7):  # reported on 10.3, and gone in 10.7
            limits = replace(limits, failing_concat_channels=0)
        return limits


_ORIN_LIMITS = Limits(
    batch=4096,
    axis=8192,
    loadables=16,
    tensor_bytes=1 << 30,
    weight_bytes=512 << 20,
    conv_kernel=32,
    conv_stride=8,
    conv_dilation=32,
    buffer_banks=15,  # there are 16, but a Conv that needs exactly 16 has been seen refused
    deconv_kernel=32,
    deconv_square=22,
    pool_window=8,
    pool_stride=16,
    pool_padding=7,
    pool_excludes_padding=True,
    clip_high=(1, 127),
    softmax_vector=8192,
    softmax_axis=1024,
    resize_nearest=32,
    resize_linear=4,
    lrn_windows=(3, 5, 7, 9),
    failing_concat_channels=2,
    image_row_bytes=64,
    image_groups=4,
    softmax=True,
    slice=True,
    shuffle=True,
    broadcast=True,
    reduce_max=True,
    reshape_beside_slice=True,
)

_ORIN_SPEED = Speed(
    mhz=1600,
    int8=MacArray(macs=7200, inputs=64, outputs=32, pixels=1, sparse_gain=1.6),
    fp16=MacArray(macs=136, inputs=32, outputs=16, pixels=8),
    stream_bytes=19,
    silu_factor=1.5,
    dram_gb_per_s=50,
    pass_ms=0.0045,
    slice_ms=0.0017,
    loadable_ms=0.09,
    trip_ms=0.06,
    reformat_ns=0.065,
    softmax_cycles=1.35,
    transpose_cycles=18,
)

ORIN, XAVIER = "dla-orin", "dla-xavier"
CHIPS = {
    ORIN: Chip(
        title="Orin",
        default_version=Version(10, 3),
        last_version=None,
        limits=_ORIN_LIMITS,
        speed=_ORIN_SPEED,
        gpu=GpuSpeed(kernel_cycles=12800, fp16_macs=410, int8_macs=700, plain_macs=20, dram_share=0.93),
        modules={
            "agx-orin": Module("AGX Orin", 1600, 16, 1300.5, 204.8),
            "agx-orin-50w": Module("AGX Orin", 1369.6, 16, 816, 204.8),
            "agx-orin-15w": Module("AGX Orin", 614.4, 6, 408, 136.5),
            "orin-nx": Module("Orin NX 16GB", 614.4, 8, 918, 102.4),
            "orin-nx-super": Module("Orin NX 16GB", 1228.8, 8, 1173, 102.4),
            "orin-nx-8gb": Module("Orin NX 8GB", 614.4, 8, 765, 102.4, dla_cores=1),
            "orin-nx-8gb-super": Module("Orin NX 8GB", 1228.8, 8, 1173, 102.4, dla_cores=1),
            "drive-orin": Module("DRIVE Orin", 1331, 16, 1275, 204.8),
        },
    ),
    XAVIER: Chip(
        title="Xavier",
        default_version=Version(8, 5),
        last_version=Version(8, 5),
        limits=replace(
            _ORIN_LIMITS,
            softmax=False,
            slice=False,
            shuffle=False,
            broadcast=False,
            reduce_max=False,
            pool_excludes_padding=False,
            image_row_bytes=32,
        ),
        speed=replace(
            _ORIN_SPEED,
            mhz=1395.2,
            int8=MacArray(macs=1600, inputs=64, outputs=32, pixels=1),
            fp16=MacArray(macs=800, inputs=64, outputs=16, pixels=1),
            dram_gb_per_s=19,
        ),
        gpu=GpuSpeed(kernel_cycles=23600, fp16_macs=295, int8_macs=730, plain_macs=13.5, dram_share=0.69),
        modules={"agx-xavier": Module("AGX Xavier", 1395.2, 8, 1377, 136.5)},
    ),
}
