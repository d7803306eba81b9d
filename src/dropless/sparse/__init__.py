"""Block-sparse matrices and their products, as in the MegaBlocks paper (Gale et al., 2022) and its stk library.

A product's three letters say whether its output, left input and right input are sparse or dense.
"""

from dropless.sparse.matrix import Matrix, mul, to_dense, to_sparse
from dropless.sparse.products import dds, dsd, sdd

__all__ = ["Matrix", "dds", "dsd", "mul", "sdd", "to_dense", "to_sparse"]
