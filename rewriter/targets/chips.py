"""The chip table: every number that differs, or could differ, from one DLA to another."""

from dataclasses import dataclass, replace

from operators.base import Limits
from rewriter.targets.version import Version


@dataclass(frozen=True, kw_only=True)
class Chip:
    title: str
    default_version: Version
    last_version: Version | None  # where the chip's boards stopped getting new releases
    limits: Limits  # under TensorRT 10.3

    def limits_under(self, version: Version) -> Limits:
        limits = self.limits
        if version < Version(8, 6, 12):
            limits = replace(limits, reduce_max=False)
        if version < Version(10):
            limits = replace(limits, reshape_beside_slice=False)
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
    image_row_bytes=64,
    image_groups=4,
    softmax=True,
    slice=True,
    shuffle=True,
    broadcast=True,
    reduce_max=True,
    reshape_beside_slice=True,
)

ORIN, XAVIER = "dla-orin", "dla-xavier"
CHIPS = {
    ORIN: Chip(title="Orin", default_version=Version(10, 3), last_version=None, limits=_ORIN_LIMITS),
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
    ),
}
