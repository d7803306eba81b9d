"""The block-sparse matrix: its fields, conversions and checks."""

import pytest
import torch

from dropless import sparse
from dropless.compat import stk
from dropless.messages import DroplessError

# Blocks of 2: [[A, 0, B], [0, 0, 0], [C, 0, 0]].
DENSE = torch.zeros(6, 6)
DENSE[:2, :2], DENSE[:2, 4:], DENSE[4:, :2] = torch.arange(1.0, 13).view(3, 2, 2)
INDICES = {
    "row_indices": [0, 0, 2],
    "column_indices": [0, 2, 0],
    "offsets": [0, 2, 2, 3],
    "column_indices_t": [0, 2, 0],
    "offsets_t": [0, 2, 2, 3],
    "block_offsets_t": [0, 2, 1],
}


def test_a_matrix_has_stks_fields():
    matrix = sparse.to_sparse(DENSE, 2)
    assert {name: getattr(matrix, name).tolist() for name in INDICES} == INDICES
    assert matrix.data.flatten().tolist() == list(range(1, 13))
    assert (matrix.row_indices.dtype, matrix.offsets.dtype) == (torch.int16, torch.int32)
    assert (matrix.size(), matrix.blocking, matrix.nnz, matrix.dim()) == ((6, 6), 2, 12, 2)
    assert stk.ops.row_indices(matrix.shape, matrix.data, matrix.offsets, matrix.column_indices).tolist() == [0, 0, 2]


@pytest.mark.parametrize("blocking", [1, 2])
def test_transposes_survive_every_operation(blocking):
    dense = DENSE[:4]
    matrix = sparse.to_sparse(dense, blocking).t()
    matrix.validate()
    for same in (
        matrix,
        matrix.clone(),
        matrix.contiguous(),
        matrix.t().t(),
        sparse.mul(stk.ops.ones_like(matrix), matrix),
    ):
        assert torch.equal(sparse.to_dense(same), dense.T)
    assert torch.equal(sparse.to_dense(sparse.mul(matrix, sparse.to_sparse(dense.T, blocking))), dense.T**2)


def test_conversions_carry_gradients_except_under_stks_names():
    dense = DENSE.clone().requires_grad_()
    matrix = sparse.to_sparse(dense, 2)
    sparse.to_dense(sparse.mul(matrix, matrix)).sum().backward()
    assert torch.equal(dense.grad, 2 * DENSE)
    assert stk.ops.to_sparse(dense, 2).data.is_leaf


def test_indices_widen_where_int16_would_overflow():
    dense = torch.zeros(1, 40_000)
    dense[0, -1] = 1
    assert sparse.to_sparse(dense).column_indices.tolist() == [39_999]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("row_indices", [0, 0, 3], r"row_indices must lie in 0\.\.2"),
        ("row_indices", [0, 2, 0], "must ascend"),
        ("column_indices", [0, -1, 0], "column_indices must lie"),
        ("column_indices", [0, 0, 0], "listed twice"),
        ("column_indices", [0, 2], r"need \(3,\)"),
        ("column_indices", [0.0, 2.0, 0.0], "must be int16"),
        ("offsets", [0, 1, 2, 3], "offsets must say"),
        ("block_offsets_t", [0, 7, 1], "each block once"),
        ("block_offsets_t", [0, 1, 2], "column order"),
        ("column_indices_t", [0, 1, 0], "column_indices_t must"),
        ("offsets_t", [0, 2, 2, 9], "offsets_t must"),
    ],
)
def test_indices_that_do_not_fit_are_refused(name, values, message):
    with pytest.raises(DroplessError, match=message):
        sparse.Matrix((6, 6), torch.ones(3, 2, 2), *map(torch.tensor, (INDICES | {name: values}).values()))


def test_mul_refuses_two_topologies_and_to_sparse_a_partial_block():
    with pytest.raises(DroplessError, match="one topology"):
        sparse.mul(sparse.to_sparse(DENSE, 2), sparse.to_sparse(DENSE.flip(0), 2))
    with pytest.raises(DroplessError, match="4 x 4 blocks"):
        sparse.to_sparse(DENSE, 4)


def test_stks_random_matrices_have_the_given_sparsity():
    matrix = stk.random.randn((2, 8, 16), sparsity=0.75, blocking=4)
    dense = stk.ops.to_dense(matrix)
    assert (dense.shape, dense.dtype, dense.count_nonzero()) == ((2, 8, 16), torch.float16, 64)
    torch.testing.assert_close(stk.ops.sum(matrix), dense.sum())


@pytest.mark.parametrize("shape", [(2, 2, 2), (3, 1, 1), (3, 1, 2)])
def test_data_that_was_replaced_by_another_shape_is_refused_before_a_kernel_reads_it(shape):
    matrix = sparse.to_sparse(DENSE, 2)
    matrix.data = torch.ones(shape)
    with pytest.raises(DroplessError, match="does not fit its topology"):
        sparse.dsd(matrix, DENSE)


def test_a_tensor_and_a_matrix_in_each_others_place_are_named():
    matrix = sparse.to_sparse(DENSE, 2)
    for call, operands in ((sparse.to_dense, [DENSE]), (sparse.to_sparse, [matrix]), (sparse.mul, [matrix, DENSE])):
        with pytest.raises(DroplessError, match=r"got a (Tensor for a Matrix|Matrix for a Tensor)"):
            call(*operands)
