"""The product of two 8-bit matrices: by torch's scaled products where the GPU has them, and else by emulation."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dropless.kernels.backend import backend_name
from dropless.kernels.float8.casts import has_float8, quantize
from dropless.kernels.float8.formats import BLOCKS, Quantized
from dropless.kernels.float8.mx import swizzle
from dropless.kernels.operator import operator, shortcut
from dropless.messages import DroplessError, notice


def multiply(left: Quantized, right: Quantized, dtype: torch.dtype, fast: bool) -> Tensor:
    """`left @ right.T`. `fast` lets Hopper keep the whole sum in its tensor cores, which hold about 14 bits of it."""
    return _product(left.data, right.data, left.scale, right.scale, left.scaling, right.scaling, dtype, fast)


def _fake_product(left: Tensor, right: Tensor, *rest: Any) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[0], dtype=rest[-2])


@operator(_fake_product)
def scaled_product(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    left_scaling: str,
    right_scaling: str,
    dtype: torch.dtype,
    fast: bool,
) -> Tensor:
    a, b = Quantized(left, left_scale, left_scaling), Quantized(right, right_scale, right_scaling)
    if left.numel() == 0 or right.numel() == 0:
        return left.new_zeros(len(left), len(right), dtype=dtype)
    if (
        left.is_cuda
        and backend_name(left_scale) != "reference"
        and _is_native(left.device, left_scaling, right_scaling)
    ):
        return _native(a, b, dtype, fast)
    announce_emulation("Linear layers", left.device)
    return _emulated(a, b, dtype)


_product = shortcut(scaled_product)


def announce_emulation(what: str, device: torch.device) -> None:
    where = "this GPU" if device.type == "cuda" else f"the {device.type.upper()}"
    notice(f"{what} have no 8-bit kernels for this recipe on {where}. They emulate it, which will not be faster.")


def require_agreement(found: Tensor, emulated: Tensor, what: str) -> None:
    error = float((found.float() - emulated.float()).norm() / emulated.float().norm())
    if not error < 0.01:
        raise DroplessError(
            f"{what} on this GPU, in torch {torch.__version__}, differs from its emulation by {error:.1%}. "
            "Choose another recipe, or set DROPLESS_BACKEND=reference to emulate this one."
        )


def _emulated(a: Quantized, b: Quantized, dtype: torch.dtype) -> Tensor:
    # bf16 holds every 8-bit value, and a GPU sums their products in fp32.
    operand = torch.bfloat16 if a.data.is_cuda and torch.cuda.is_bf16_supported(False) else torch.float32
    options: dict[str, Any] = {} if operand == torch.float32 else {"out_dtype": torch.float32}
    with torch.autocast(a.data.device.type, enabled=False):
        if a.scaling == "tensor":
            sums = torch.mm(a.data.to(operand), b.data.to(operand).T, **options)
            # The smaller scale first, so that nothing overflows on the way to a finite result.
            return sums.mul_(a.scale.minimum(b.scale)).mul_(a.scale.maximum(b.scale)).to(dtype)
        return torch.mm(a.dequantize(operand), b.dequantize(operand).T, **({} if dtype == operand else options)).to(
            dtype
        )


@functools.cache
def _is_native(device: torch.device, left_scaling: str, right_scaling: str) -> bool:
    """Block scales must be laid out just so, and a wrong layout raises no error, so those products are tried first."""
    if not has_float8(device):
        return False
    if BLOCKS[left_scaling][1] == 0:
        return True
    major = torch.cuda.get_device_capability(device)[0]
    if not (major >= 10 if left_scaling == "1x32" else major == 9):
        return False
    return passes_trial(device, left_scaling, right_scaling)


def passes_trial(device: torch.device, left_scaling: str, right_scaling: str) -> bool:
    """False where torch lacks the product. One that differs from the emulation is refused."""
    a = quantize(uneven_values((200, 640), device), left_scaling)
    b = quantize(uneven_values((272, 640), device), right_scaling)
    try:
        found = _native(a, b, torch.bfloat16, fast=False)
    except NotImplementedError:  # torch's answer where its cuBLAS is too old
        return False
    require_agreement(found, _emulated(a, b, torch.float32), f"The product with {left_scaling} scales")
    return True


def uneven_values(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Neighbouring blocks get different scales, so that a misplaced one shows. The random state is left alone."""
    generator = torch.Generator().manual_seed(shape[-2])
    values, *sizes = (
        torch.randn(size, generator=generator, device="cpu") for size in (shape, (*shape[:-1], 1), shape[-1:])
    )
    return (values * (sizes[0] + sizes[1]).exp2()).to(device, torch.bfloat16)


def _native(a: Quantized, b: Quantized, dtype: torch.dtype, fast: bool) -> Tensor:
    height, width = len(a.data), len(b.data)
    in_blocks = BLOCKS[a.scaling][1] > 0
    if b.scaling == "row":
        a, b = _with_room_on_the_right(a, b)
    (left, left_scale, left_kind), (right, right_scale, right_kind) = (
        _for_torch(q, 128 if in_blocks else 16) for q in (a, b)
    )
    layout = F.SwizzleType.SWIZZLE_32_4_4 if a.scaling == "1x32" else None
    widest = torch.bfloat16 if a.scaling == "row" else torch.float32  # that every GPU writes
    product = F.scaled_mm(
        left,
        right.T,
        left_scale,
        left_kind,
        right_scale.view(1, -1) if b.scaling == "row" else right_scale,
        right_kind,
        swizzle_a=layout,
        swizzle_b=layout,
        output_dtype=dtype if dtype in (torch.bfloat16, torch.float16) else widest,
        use_fast_accum=fast and not in_blocks,
    )
    return (product if product.shape == (height, width) else product[:height, :width].contiguous()).to(dtype)


def _with_room_on_the_right(a: Quantized, b: Quantized) -> tuple[Quantized, Quantized]:
    """torch applies b's row scales to the sums before a's. Move to a whatever could overflow on the way."""
    excess = b.scale.nan_to_num(0).amax().mul_(2.0**-88).clamp_(min=1)  # a power of two; sums are below 2**40
    return a._replace(scale=a.scale * excess), b._replace(scale=b.scale / excess)


def _for_torch(q: Quantized, multiple: int) -> tuple[Tensor, Tensor, Any]:
    """The values padded with zeros to `multiple` both ways, the scales as torch wants them, and its name for them."""
    data, scale = q.data.contiguous(), q.scale
    more_rows, more_columns = (-size % multiple for size in data.shape)
    if more_rows or more_columns:
        data = F.pad(data.view(torch.uint8), (0, more_columns, 0, more_rows)).view(data.dtype)
    if more_rows and BLOCKS[q.scaling][0] == 1:
        scale = F.pad(scale, (0, 0, 0, more_rows), value=1)
    match q.scaling:
        case "row":
            return data, scale.contiguous(), F.ScalingType.RowWise
        case "1x128":
            return data, scale.T.flatten().view(scale.shape[::-1]).T, F.ScalingType.BlockWise1x128
        case "128x128":
            return data, F.pad(scale, (0, -scale.shape[1] % 4), value=1).T, F.ScalingType.BlockWise128x128
        case "1x32":
            return data, swizzle(scale), F.ScalingType.BlockWise1x32
    return data, scale, F.ScalingType.TensorWise
