"""Add a gradient to its sum."""

import torch
from torch import Tensor

from dropless.kernels.backend import backend_name
from dropless.kernels.operator import on_its_device, untraced

_LEAST_ELEMENTS = 2**18


@on_its_device
def add_into(total: Tensor, gradient: Tensor) -> None:
    """`total += gradient`. Between two types, torch's kernel for that reads an element at a time."""
    large = gradient.itemsize < total.itemsize and total.numel() >= _LEAST_ELEMENTS and total.shape == gradient.shape
    dense = large and total.is_contiguous() and gradient.is_contiguous() and untraced(total) and untraced(gradient)
    if not dense or backend_name(total) == "reference":
        total.add_(gradient)
    else:
        from dropless.kernels.triton import sums

        sums.add_into(total, gradient)


@on_its_device
def add_rows_into(total: Tensor, rows: Tensor, gradient: Tensor, skipped: int | None) -> None:
    """`total[rows[i]] += gradient[i]` unless that row is `skipped`, in the same order in every run."""
    dense = total.is_contiguous() and untraced(total) and untraced(gradient)
    if len(rows) and dense and backend_name(total) != "reference":
        from dropless.kernels.triton import sums

        sums.add_rows_into(total, rows, gradient.contiguous(), skipped)
        return
    gradient = gradient.float() if skipped is None else gradient.float().where((rows != skipped)[:, None], 0)
    # A row's whole gradient lands on its first place in `ordered` and its other places get zeros, so the order of the
    # atomic additions below cannot change a bit.
    ordered = rows.sort().values
    places = torch.searchsorted(ordered, rows)
    by_place = torch.ops.aten.embedding_dense_backward(gradient, places, len(places), -1, False)
    total.index_add_(0, ordered, by_place.to(total.dtype))
