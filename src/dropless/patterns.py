"""The name patterns of `training.freeze`, `optimizer.no_decay` and `convert`."""

import fnmatch
import re
from collections.abc import Iterable


def matches(name: str, patterns: Iterable[str]) -> bool:
    """With wildcards a pattern spans the whole name. Without, it is any part, but `layers.1` is not `layers.10`."""
    return any(
        fnmatch.fnmatchcase(name, pattern)
        if set(pattern) & set("*?[")
        else re.search(re.escape(pattern) + r"(?!(?<=\d)\d)", name)
        for pattern in patterns
    )
