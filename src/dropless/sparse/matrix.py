"""The block-sparse matrix, its conversions and its element-wise product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dropless.messages import DroplessError
from dropless.sparse.topology import Topology, check_layout, check_values, column_order, offsets_of


class Matrix:
    """A matrix of square blocks in compressed rows, with the constructor and the fields of `stk.Matrix`.

    `data` is [blocks, blocking, blocking]. It may be on the meta device if the matrix is only a topology for `sdd`.
    The last three arguments are derived when left out. `t()` changes only `shape` and `is_contiguous()`: the data
    and the indices go on describing the matrix as stored.
    """

    def __init__(
        self,
        size: Sequence[int],
        data: Tensor,
        row_indices: Tensor,
        column_indices: Tensor,
        offsets: Tensor,
        column_indices_t: Tensor | None = None,
        offsets_t: Tensor | None = None,
        block_offsets_t: Tensor | None = None,
    ) -> None:
        self.shape = torch.Size(size)
        self.data = data.view(-1, 1, 1) if data.dim() == 1 else data
        self._transposed = False
        if self.data.dim() != 3 or self.data.shape[1] != self.data.shape[2]:
            raise DroplessError(f"data has shape {tuple(data.shape)}; it must be [blocks, blocking, blocking].")
        grid = _block_grid(self.shape, self.blocking)
        if column_indices_t is None or offsets_t is None or block_offsets_t is None:
            given = {"row_indices": row_indices, "column_indices": column_indices, "offsets": offsets}
            check_layout(given, len(self.data), *grid)
            column_indices_t, offsets_t, block_offsets_t = column_order(row_indices, column_indices, grid[1])
        indices = (row_indices, column_indices, offsets, column_indices_t, offsets_t, block_offsets_t)
        self._topology = Topology(*(index.contiguous() for index in indices))
        self.validate()

    def validate(self) -> None:
        """Raise unless the indices describe distinct blocks inside the matrix. The constructor calls this."""
        stored = self.t() if self._transposed else self
        check_layout(self._topology._asdict(), len(self.data), *_block_grid(stored.shape, self.blocking))
        if not self.data.is_meta and self.device != self.offsets.device:
            raise DroplessError(f"data is on {self.device} and its indices are on {self.offsets.device}.")
        if not self.offsets.is_meta:
            check_values(self._topology)

    row_indices = property(lambda self: self._topology.row_indices)
    column_indices = property(lambda self: self._topology.column_indices)
    offsets = property(lambda self: self._topology.offsets)
    column_indices_t = property(lambda self: self._topology.column_indices_t)
    offsets_t = property(lambda self: self._topology.offsets_t)
    block_offsets_t = property(lambda self: self._topology.block_offsets_t)

    dtype = property(lambda self: self.data.dtype)
    device = property(lambda self: self.data.device)
    is_cuda = property(lambda self: self.data.is_cuda)
    requires_grad = property(lambda self: self.data.requires_grad)
    blocking = property(lambda self: self.data.shape[1], doc="The side of a block.")
    nnz = property(lambda self: self.data.numel(), doc="The number of stored elements.")

    @property
    def grad(self) -> Matrix | None:
        return None if self.data.grad is None else self.with_data(self.data.grad)

    def size(self) -> torch.Size:
        return self.shape

    def dim(self) -> int:
        return len(self.shape)

    def is_contiguous(self) -> bool:
        return not self._transposed

    def requires_grad_(self, requires_grad: bool = True) -> Matrix:
        self.data.requires_grad_(requires_grad)
        return self

    def with_data(self, data: Tensor) -> Matrix:
        """Other values in the same places. Unlike the constructor, this does not wait for the device."""
        if data.shape != self.data.shape:
            raise DroplessError(f"data has shape {tuple(data.shape)}; this topology needs {tuple(self.data.shape)}.")
        result = self._alias()
        result.data = data
        return result

    def clone(self) -> Matrix:
        result = self.with_data(self.data.clone())
        result._topology = Topology(*(index.clone() for index in self._topology))
        return result

    def to(self, target: torch.device | torch.dtype | str | int) -> Matrix:
        """Move or cast this matrix, in place as `nn.Module.to` does."""
        if isinstance(target, torch.dtype):
            self.data = self.data.to(target)
        else:
            self.data = self.data if self.data.is_meta else self.data.to(target)
            self._topology = Topology(*(index.to(target) for index in self._topology))
        return self

    def cuda(self) -> Matrix:
        return self.to("cuda")

    def t(self) -> Matrix:
        if self.dim() != 2:
            raise DroplessError(f"t() needs a matrix of two dimensions; this one has shape {tuple(self.shape)}.")
        result = self._alias()
        result.shape = torch.Size((self.shape[1], self.shape[0]))
        result._transposed = not self._transposed
        return result

    def contiguous(self) -> Matrix:
        """The same matrix, stored by its own rows."""
        if not self._transposed:
            return self
        order = self.block_offsets_t.long()
        data = self.data if self.data.is_meta else self.data[order].mT.contiguous()
        return Matrix(self.shape, data, self.column_indices[order], self.column_indices_t, self.offsets_t)

    def view(self, *shape: int) -> Matrix:
        """Regroup the leading dimensions."""
        if shape[-1] != self.shape[-1] or math.prod(shape) != self.shape.numel() or len(shape) < 2:
            raise DroplessError(f"Shape {tuple(self.shape)} cannot be viewed as {shape}: only rows can be regrouped.")
        if self._transposed:
            raise DroplessError("A transposed matrix cannot be viewed in another shape; call contiguous() first.")
        result = self._alias()
        result.shape = torch.Size(shape)
        return result

    def _alias(self) -> Matrix:
        """A shallow copy that torch.compile can trace, which `copy.copy` is not in torch 2.11."""
        result = object.__new__(Matrix)
        result.shape, result.data = self.shape, self.data
        result._topology, result._transposed = self._topology, self._transposed
        return result

    def __repr__(self) -> str:
        return f"Matrix(shape={tuple(self.shape)}, {len(self.data)} blocks of {self.blocking}, {self.dtype})"


def _block_grid(shape: torch.Size, blocking: int) -> tuple[int, int]:
    if len(shape) < 2 or blocking < 1 or shape[:-1].numel() % blocking or shape[-1] % blocking:
        raise DroplessError(f"Shape {tuple(shape)} is not a whole number of {blocking} x {blocking} blocks.")
    return shape[:-1].numel() // blocking, shape[-1] // blocking


def check_kinds(call: str, *operands: tuple[Any, type]) -> None:
    """Refuse a Tensor in the place of a Matrix, or the reverse, and a Matrix whose `data` was replaced by a misfit."""
    for operand, kind in operands:
        if not isinstance(operand, kind):
            kinds = ", ".join(kind.__name__ for _, kind in operands)
            raise DroplessError(f"{call} takes ({kinds}); it got a {type(operand).__name__} for a {kind.__name__}.")
        if isinstance(operand, Matrix):
            blocks, shape = operand.row_indices.shape[0], operand.data.shape
            columns = operand.shape[-1] if operand.is_contiguous() else operand.shape[0]
            if shape != (blocks, shape[-1], shape[-1]) or (operand.offsets_t.shape[0] - 1) * shape[-1] != columns:
                raise DroplessError(f"{call} got a Matrix whose data, {tuple(shape)}, does not fit its topology.")


def to_dense(matrix: Matrix) -> Tensor:
    """The matrix as a tensor, with zeros outside its blocks."""
    check_kinds("to_dense(matrix)", (matrix, Matrix))
    if not matrix.is_contiguous():
        return to_dense(matrix.t()).t().contiguous()
    grid = matrix.data.new_zeros(*_block_grid(matrix.shape, matrix.blocking), matrix.blocking, matrix.blocking)
    grid[matrix.row_indices.long(), matrix.column_indices.long()] = matrix.data
    return grid.transpose(1, 2).reshape(matrix.shape)


def to_sparse(dense: Tensor, blocking: int = 1) -> Matrix:
    """The blocks of `dense` that are not all zeros."""
    check_kinds("to_sparse(dense)", (dense, Tensor))
    block_rows, block_columns = _block_grid(dense.shape, blocking)
    grid = dense.reshape(block_rows, blocking, block_columns, blocking).transpose(1, 2)
    rows, columns = (grid != 0).any(dim=(2, 3)).nonzero(as_tuple=True)
    # stk's indices are int16; they widen here where stk would refuse the size.
    dtype = torch.int16 if max(block_rows, block_columns) < 2**15 else torch.int32
    return Matrix(dense.shape, grid[rows, columns], rows.to(dtype), columns.to(dtype), offsets_of(rows, block_rows))


def mul(a: Matrix, b: Matrix) -> Matrix:
    """The element-wise product of two matrices that store the same blocks."""
    check_kinds("mul(a, b)", (a, Matrix), (b, Matrix))
    if a.is_contiguous() != b.is_contiguous():
        a, b = a.contiguous(), b.contiguous()
    indices = ((a.row_indices, b.row_indices), (a.column_indices, b.column_indices))
    same_sizes = a.shape == b.shape and a.data.shape == b.data.shape
    if not same_sizes or not all(ours is theirs or torch.equal(ours, theirs) for ours, theirs in indices):
        raise DroplessError(f"mul needs two matrices with one topology; {a} and {b} store different blocks.")
    return a.with_data(a.data * b.data)
