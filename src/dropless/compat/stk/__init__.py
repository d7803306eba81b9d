"""stk's names for `dropless.sparse`: `from dropless.compat import stk`."""

from dropless.compat.stk import ops, random
from dropless.sparse import Matrix

__all__ = ["Matrix", "ops", "random"]
