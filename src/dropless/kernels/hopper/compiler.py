"""Compile a kernel with NVRTC, and keep the result on disk. This needs no GPU."""

import contextlib
import functools
import hashlib
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dropless.cache import cache_folder
from dropless.messages import notice

_OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17", "-default-device", "--ptxas-options=-v", "--ftz=true")


class Unavailable(RuntimeError):
    """The Hopper kernels cannot be built or loaded on this machine."""


def cubin(file: str, constants: Mapping[str, object]) -> bytes:
    """The compiled kernel, from the cache if it is there whole. Any number of processes may fill the cache at once."""
    key = repr((file, sorted(constants.items()), _OPTIONS, _sources(), _call("nvrtcVersion")))
    path = cache_folder("kernels") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    image, _ = compile_kernel(file, constants)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")  # a tempfile's could be read by its owner alone
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(image).digest() + image)
        draft.replace(path)
    except OSError as error:
        notice(f"Kernels cannot be kept in {path.parent} ({error.strerror}); set DROPLESS_CACHE to a writable folder.")
    return image


def compile_kernel(file: str, constants: Mapping[str, object]) -> tuple[bytes, str]:
    """The kernel for sm_90a with `constants` defined, and the assembler's report of registers and spills."""
    sources = _sources()
    headers = {name.encode(): text for name, text in sources.items() if name.endswith(".cuh")}
    (program,) = _call(
        "nvrtcCreateProgram", sources[file], file.encode(), len(headers), [*headers.values()], [*headers]
    )
    try:
        # NVRTC's own cache, where it has one, gives no report, and would hide what a cold start costs.
        options = [*_OPTIONS, "--no-cache"] if _call("nvrtcVersion") >= [12, 9] else [*_OPTIONS]
        options += [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in constants.items()]
        (status,) = _nvrtc().nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _read(program, "ProgramLog").rstrip(b"\0").decode()
        if status:
            raise Unavailable(f"NVRTC could not compile {file}: {log}")
        return _read(program, "CUBIN"), log
    finally:
        _call("nvrtcDestroyProgram", program)


@functools.cache
def _sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.cu*"))}


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise Unavailable("the package cuda-bindings is not installed") from error
    return nvrtc


def _call(function: str, *arguments: object) -> list[Any]:
    try:
        status, *results = getattr(_nvrtc(), function)(*arguments)
    except RuntimeError as error:  # raised when the library itself is missing
        raise Unavailable(str(error)) from error
    if status:
        raise Unavailable(f"{function} failed with {status!r}")
    return results


def _read(program: object, what: str) -> bytes:
    (size,) = _call(f"nvrtcGet{what}Size", program)
    buffer = bytearray(size)
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)
