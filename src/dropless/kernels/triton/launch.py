"""Launch a small Triton kernel without its argument binder, which takes longer on the host than the kernel runs."""

import functools
from typing import Any

import triton

_compiled: dict[tuple, Any] = {}


def launch(
    kernel: Any, grid: tuple[int, int], tensors: list[Any], sizes: list[int], constants: tuple, warps: int = 4
) -> None:
    """The kernel takes `tensors`, of which any but the first may be None, then `sizes`, then `constants`."""
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    device = tensors[0].get_device()
    usual = device >= 0 and max(sizes) < 2**31 and functools.reduce(int.__or__, addresses) % 16 == 0
    kinds = [(size == 1, size % 16 == 0) for size in sizes]  # what Triton specialises on
    key = (id(kernel), device, constants, warps, *kinds, *[tensor is None or tensor.dtype for tensor in tensors])
    if usual and key in _compiled:
        stream = triton.runtime.driver.active.get_current_stream(device)
        _compiled[key][(*grid, 1)](*addresses, *sizes, *constants, stream=stream)
    else:
        compiled = kernel[grid](*tensors, *sizes, *constants, num_warps=warps)
        if usual:
            _compiled[key] = compiled
