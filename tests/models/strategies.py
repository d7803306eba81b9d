"""Hypothesis strategies for parts of tensors."""

from hypothesis import strategies as st


def boxes(shape):
    ends = (st.lists(st.integers(0, size), min_size=2, max_size=2).map(sorted) for size in shape)
    return st.tuples(*ends).map(lambda pairs: tuple(slice(*pair) for pair in pairs))
