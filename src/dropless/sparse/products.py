"""sdd, dsd and dds with their gradients. Two operators serve all three, and each one's backward uses both."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from dropless.kernels.backend import backend_name
from dropless.messages import DroplessError
from dropless.sparse.matrix import Matrix, check_kinds
from dropless.sparse.topology import Topology


def sdd(a: Tensor, b: Tensor, topo: Matrix) -> Matrix:
    """`a @ b`, computed only at the blocks that `topo` stores. The values in `topo` are not read."""
    _check_operands("sdd(a, b, topo)", (a, Tensor), (b, Tensor), (topo, Matrix))
    if topo.shape != (a.shape[0], b.shape[1]):
        raise DroplessError(
            f"The topology is {_size(topo)}, but the product of {_size(a)} and {_size(b)} "
            f"needs one of {a.shape[0]} x {b.shape[1]}."
        )
    if not topo.is_contiguous():
        a, b = b.t(), a.t()
    return topo.with_data(_sampled(*_one_dtype(a, b), list(topo._topology), topo.blocking))


def dsd(a: Matrix, b: Tensor) -> Tensor:
    """`a @ b` for a sparse `a`."""
    _check_operands("dsd(a, b)", (a, Matrix), (b, Tensor))
    return _sparse(*_one_dtype(a.data, b), list(a._topology), not a.is_contiguous())


def dds(a: Tensor, b: Matrix) -> Tensor:
    """`a @ b` for a sparse `b`."""
    _check_operands("dds(a, b)", (a, Tensor), (b, Matrix))
    return dsd(b.t(), a.t()).t().contiguous()


def _size(operand: Tensor | Matrix) -> str:
    return " x ".join(map(str, operand.shape))


def _check_operands(call: str, *operands: tuple[Any, type]) -> None:
    check_kinds(call, *operands)
    a, b, *topology = (operand for operand, _ in operands)
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise DroplessError(f"{call} cannot multiply {_size(a)} by {_size(b)}; it takes m x k and k x n.")
    devices = [a.device, b.device, *(m.offsets.device for m in (a, b, *topology) if isinstance(m, Matrix))]
    if any(device != a.device for device in devices):
        raise DroplessError(f"{call} needs values and indices on one device; they are on {set(map(str, devices))}.")


def _one_dtype(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if not a.is_meta and torch.is_autocast_enabled(a.device.type):
        dtype = torch.get_autocast_dtype(a.device.type)
        a, b = (x if x.dtype == torch.float64 else x.to(dtype) for x in (a, b))
    if a.dtype != b.dtype or not a.is_floating_point():
        raise DroplessError(f"A sparse product needs one floating-point type; it got {a.dtype} and {b.dtype}.")
    return a, b


def _runs_on_triton(a: Tensor, b: Tensor) -> bool:
    return a.numel() > 0 and b.numel() > 0 and a.dtype != torch.float64 and backend_name(a) != "reference"


def _widened(x: Tensor) -> Tensor:
    """A fresh copy in at least fp32, so that the result depends on neither strides nor alignment."""
    return x.to(torch.promote_types(x.dtype, torch.float32), copy=True, memory_format=torch.contiguous_format)


@torch.library.custom_op("dropless::sdd", mutates_args=())
def _sampled(left: Tensor, right: Tensor, indices: list[Tensor], blocking: int) -> Tensor:
    topology = Topology(*indices)
    if _runs_on_triton(left, right) and len(topology.row_indices):
        from dropless.kernels.triton.block_sparse import sampled_product

        return sampled_product(left, right, topology.row_indices, topology.column_indices, blocking)
    out = left.new_empty(len(topology.row_indices), blocking, blocking)
    rows, columns = (_widened(x).unflatten(0, (len(x) // blocking, blocking)) for x in (left, right.t()))
    with torch.autocast(left.device.type, enabled=False):
        for row, (start, end) in zip(rows, pairwise(topology.offsets.tolist()), strict=True):
            out[start:end] = row @ columns[topology.column_indices[start:end].long()].mT
    return out


@torch.library.custom_op("dropless::dsd", mutates_args=())
def _sparse(blocks: Tensor, dense: Tensor, indices: list[Tensor], transposed: bool) -> Tensor:
    topology = Topology(*indices)
    offsets, columns, order = (
        (topology.offsets_t, topology.column_indices_t, topology.block_offsets_t)
        if transposed
        else (topology.offsets, topology.column_indices, None)
    )
    if _runs_on_triton(dense, blocks):
        from dropless.kernels.triton.block_sparse import sparse_product

        return sparse_product(blocks, dense, offsets, columns, order)
    blocking = blocks.shape[-1]
    out = dense.new_empty((len(offsets) - 1) * blocking, dense.shape[1])
    blocks = _widened(blocks if order is None else blocks[order.long()].mT)
    dense = _widened(dense).unflatten(0, (len(dense) // blocking, blocking))
    with torch.autocast(dense.device.type, enabled=False):
        for row, (start, end) in enumerate(pairwise(offsets.tolist())):
            stored = blocks[start:end].transpose(0, 1).flatten(1)
            out[row * blocking : (row + 1) * blocking] = stored @ dense[columns[start:end].long()].flatten(0, 1)
    return out


@_sampled.register_fake
def _(left: Tensor, right: Tensor, indices: list[Tensor], blocking: int) -> Tensor:
    return left.new_empty(Topology(*indices).row_indices.shape[0], blocking, blocking)


@_sparse.register_fake
def _(blocks: Tensor, dense: Tensor, indices: list[Tensor], transposed: bool) -> Tensor:
    topology = Topology(*indices)
    offsets = topology.offsets_t if transposed else topology.offsets
    return dense.new_empty((offsets.shape[0] - 1) * blocks.shape[-1], dense.shape[1])


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, indices, ctx.last_argument = inputs
    ctx.save_for_backward(a, b, *indices)


def _sampled_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    left, right, *indices = ctx.saved_tensors
    grad_left = _sparse(grad, right.t(), indices, False) if ctx.needs_input_grad[0] else None
    grad_right = _sparse(grad, left, indices, True).t() if ctx.needs_input_grad[1] else None
    return grad_left, grad_right, [None] * len(indices), None


def _sparse_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    blocks, dense, *indices = ctx.saved_tensors
    transposed = ctx.last_argument
    left, right = (dense, grad) if transposed else (grad, dense)
    grad_blocks = _sampled(left, right.t(), indices, blocks.shape[-1]) if ctx.needs_input_grad[0] else None
    grad_dense = _sparse(blocks, grad, indices, not transposed) if ctx.needs_input_grad[1] else None
    return grad_blocks, grad_dense, [None] * len(indices), None


_sampled.register_autograd(_sampled_backward, setup_context=_save_operands)
_sparse.register_autograd(_sparse_backward, setup_context=_save_operands)
