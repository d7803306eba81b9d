"""The token cache's folder, which many processes fill at once and any of them may be killed while filling."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dropless.cache import cache_folder
from dropless.messages import DroplessError

# Part of the folder's name, so that one version never reads another's files. Raise it with any change to the files,
# to how text is cleaned and cut, or to the order of samples.
VERSION = 1


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]


def entry(name: str) -> Path:
    return cache_folder("tokens") / f"v{VERSION}" / name


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise DroplessError(
            f"Cannot write the token cache at {path.parent}: {error.strerror or error}. "
            "Set DROPLESS_CACHE to a writable folder with room."
        ) from error


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Hold the right to build `path`; False if `wait` is off and another has it. A killed holder gives it up."""
    lock = FileLock(f"{path}.lock")
    with _writing(path), contextlib.suppress(Timeout):
        lock.acquire(timeout=-1 if wait else 0)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def write(path: Path, *chunks: Any) -> None:
    """Write buffers as one file, which appears whole or not at all. Call it under a lock."""
    partial = path.with_name(path.name + ".partial")
    with _writing(path):
        with partial.open("wb") as file:
            file.writelines(chunks)
        os.replace(partial, path)


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    """The JSON value at `path`, computed by one process if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    with locked(path):
        with contextlib.suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        stored = json.dumps(compute())
        write(path, stored.encode())
        return json.loads(stored)
