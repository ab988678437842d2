"""The numbers that bound a DLA. Targets judge by them and lowerings aim at them."""

from dataclasses import dataclass

from operators.ir.integers import ceil_div


@dataclass(frozen=True)
class Limits:
    """Orin with TensorRT 10.3, in FP16. Other chips and versions replace fields."""

    batch: int = 4096
    axis: int = 8192
    loadables: int = 16
    tensor_bytes: int = 1 << 30  # all intermediate tensors of one loadable
    weight_bytes: int = 512 << 20

    conv_kernel: int = 32
    conv_stride: int = 8
    conv_dilation: int = 32
    buffer_banks: int = 15  # there are 16, but a Conv that needs exactly 16 has been seen refused
    deconv_kernel: int = 32  # the stride too
    deconv_square: int = 22  # a kernel and stride above this on both axes is disabled

    pool_window: int = 8
    pool_stride: int = 16
    pool_padding: int = 7
    pool_excludes_padding: bool = True  # whether an average may leave the padding uncounted

    clip_high: tuple[int, int] = (1, 127)
    softmax_vector: int = 8192  # when every other axis is 1
    softmax_axis: int = 1024
    resize_nearest: int = 32
    resize_linear: int = 4
    lrn_windows: tuple[int, ...] = (3, 5, 7, 9)

    image_row_bytes: int = 64  # a row of a dla_hwc4 input is padded to a multiple of this
    image_groups: int = 4  # of the Conv that reads such an input

    softmax: bool = True
    slice: bool = True
    shuffle: bool = True
    broadcast: bool = True  # from (N,C,1,1) and (N,1,1,1)
    reduce_max: bool = True
    reshape_beside_slice: bool = True  # or beside Concat

    @staticmethod
    def banks(channels: int, padded_width: int, kernel: tuple[int, int], dilation_h: int = 1) -> int:
        """The 32 KiB banks of the convolution buffer that an FP16 Conv needs, for weights and for rows of data."""
        row_entries = ceil_div(ceil_div(channels, 16) * padded_width, 4)
        rows = (kernel[0] - 1) * dilation_h + 1
        return ceil_div(channels * kernel[0] * kernel[1], 16384) + ceil_div(row_entries * rows, 256)
