"""Where dropless keeps what it can build again: compiled kernels and tokenised text."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """`$DROPLESS_CACHE/name`, by default under the user's cache folder. It may not exist yet."""
    if root := os.environ.get("DROPLESS_CACHE"):
        return Path(root) / name
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dropless" / name
