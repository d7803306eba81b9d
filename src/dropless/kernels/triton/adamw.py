"""One pass over a parameter: clip its gradient, update Adam's moments and the master weight, write the compute copy,
and zero the gradient sum. Each program takes BLOCK consecutive elements; the pass is bound by memory.

What depends on the gradient's norm is read from the device, so the host never waits. A skipped step is one whose
coefficients are all zero: it leaves every value as it was, and still zeroes the gradient.
"""

import torch
import triton
import triton.language as tl

_BLOCK = 1024  # 4 a thread: with more, the 16-bit store takes another layout and goes through shared memory


@triton.jit
def _adamw_kernel(
    master_ptr: tl.tensor, gradient_ptr: tl.tensor, mean_ptr: tl.tensor, square_ptr: tl.tensor, copy_ptr: tl.tensor,
    coefficients_ptr: tl.tensor, size: tl.tensor, eps: tl.tensor, weight_decay: tl.tensor, l2_penalty: tl.tensor,
    WRITE_COPY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    clip = tl.load(coefficients_ptr)
    mean_rate = tl.load(coefficients_ptr + 1)
    square_rate = tl.load(coefficients_ptr + 2)
    step_size = tl.load(coefficients_ptr + 3)
    square_correction = tl.load(coefficients_ptr + 4)
    lr = tl.load(coefficients_ptr + 5)

    master = tl.load(master_ptr + offsets, mask=inside, other=0.0)
    gradient = tl.load(gradient_ptr + offsets, mask=inside, other=0.0)
    mean = tl.load(mean_ptr + offsets, mask=inside, other=0.0)
    square = tl.load(square_ptr + offsets, mask=inside, other=0.0)

    gradient = tl.where(clip > 0, gradient, 0.0) * clip + l2_penalty * master  # 0 * NaN would be NaN
    mean += mean_rate * (gradient - mean)
    square += square_rate * (gradient * gradient - square)
    master *= 1 - lr * weight_decay
    master -= step_size * mean / (tl.sqrt(square) * square_correction + eps)

    tl.store(master_ptr + offsets, master, mask=inside)
    tl.store(mean_ptr + offsets, mean, mask=inside)
    tl.store(square_ptr + offsets, square, mask=inside)
    tl.store(gradient_ptr + offsets, tl.zeros_like(gradient), mask=inside)
    if WRITE_COPY:
        tl.store(copy_ptr + offsets, master.to(copy_ptr.dtype.element_ty), mask=inside)


def adamw_update(
    master: torch.Tensor,
    gradient: torch.Tensor,
    mean: torch.Tensor,
    square: torch.Tensor,
    copy: torch.Tensor | None,
    coefficients: torch.Tensor,
    eps: float,
    weight_decay: float,
    l2_penalty: float,
) -> None:
    """Update contiguous tensors of one shape in place. All are fp32 but `copy`."""
    size = master.numel()
    _adamw_kernel[(triton.cdiv(size, _BLOCK),)](
        master, gradient, mean, square, master if copy is None else copy, coefficients,
        size, eps, weight_decay, l2_penalty,
        WRITE_COPY=copy is not None, BLOCK=_BLOCK, num_warps=8,
    )  # fmt: skip
    torch.autograd.graph.increment_version([master] if copy is None else [master, copy])
