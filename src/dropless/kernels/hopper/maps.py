"""Describe operands to the copy engine (TMA), which reads boxes of 64 rows by 128 bytes from them."""

from typing import NamedTuple

from torch import Tensor

# Where a box leaves its map, the copy engine makes dummy reads anywhere in the 128 KiB after the map's address,
# unless the driver sees that the tensor is smaller. It cannot see that through overlapping or strided axes.
_DUMMY_READ_BYTES = 128 << 10


class Map(NamedTuple):
    tensor: Tensor  # keeps a copy alive until the launch
    sizes: tuple[int, ...]  # four axes, the contiguous one first
    byte_strides: tuple[int, ...]  # of the other three


def matrices(stack: Tensor, width: int) -> Map:
    """`stack` is [E, depth, width or 2 * width]. Axes: depth and width in memory order, gate or up, expert."""
    (num_experts, depth, columns), (expert_step, depth_step, column_step) = stack.shape, stack.stride()
    plane, step = ((width, depth), depth_step) if column_step == 1 else ((depth, width), column_step)
    size = stack.element_size()
    strides = size * step, size * width * column_step, size * expert_step
    return Map(readable(stack), (*plane, columns // width, num_experts), strides)


def ragged_rows(rows: Tensor) -> Map:
    """Reads any run of up to 64 rows, padded with zeros: the idea of `triton.tools.ragged_tma`.

    A box starts so near the end of the second axis, 2**30 rows long, that it leaves the map after the wanted number
    of rows. The third axis moves it to the wanted row, and the fourth takes those 2**30 rows off again, modulo 2**64.
    """
    num_rows, width = rows.shape
    pitch = width * rows.element_size()
    return Map(readable(rows), (width, 2**30, num_rows + 1, 2**30 + 1), (pitch, pitch, 2**34 - pitch))


def readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy with its strides, at an aligned address with room for the dummy reads."""
    size, start = tensor.element_size(), tensor.data_ptr()
    room = tensor.untyped_storage().nbytes() - tensor.storage_offset() * size
    if start % 16 == 0 and room >= _DUMMY_READ_BYTES:
        return tensor
    span = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    copy = tensor.new_empty(max(span, _DUMMY_READ_BYTES // size))
    copy[:span] = tensor.as_strided((span,), (1,))
    return copy.as_strided(tensor.shape, tensor.stride())
