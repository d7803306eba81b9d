"""Which back end computes on a tensor."""

import functools
import importlib
import importlib.util
import os

import torch

from dropless.kernels.interface import Backend
from dropless.messages import DroplessError, logger, notice

_MODULES = {"reference": "reference", "triton": "triton.products", "hopper": "hopper.products"}


def backend_name(tensor: torch.Tensor) -> str:
    """`reference`, `triton` or `hopper`: the fastest for the tensor's device, unless `DROPLESS_BACKEND` names one."""
    return _choose(tensor.device, tensor.dtype, os.environ.get("DROPLESS_BACKEND", ""))


def backend_for(tensor: torch.Tensor) -> Backend:
    return _load(backend_name(tensor))


def announce(tensor: torch.Tensor) -> None:
    """Log, once, which back end multiplies such a tensor."""
    _announce(tensor.device, tensor.dtype, backend_name(tensor))


@functools.cache
def _announce(device: torch.device, dtype: torch.dtype, name: str) -> None:
    logger.info("Experts in %s on %s run on the %s kernels.", str(dtype).removeprefix("torch."), device, name)


@functools.cache
def _load(name: str) -> Backend:
    return importlib.import_module(f"dropless.kernels.{_MODULES[name]}")


@functools.cache
def _choose(device: torch.device, dtype: torch.dtype, wanted: str) -> str:
    if wanted and wanted not in _MODULES:
        raise DroplessError(f"DROPLESS_BACKEND is {wanted!r}; use one of {', '.join(_MODULES)}, or leave it unset.")
    name = wanted or _fastest(device, dtype)
    interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if name != "reference" and device.type != "cuda" and not interpreted:
        raise DroplessError(f"DROPLESS_BACKEND is {wanted!r}, which needs a GPU, but the tensors are on {device}.")
    return name


def _fastest(device: torch.device, dtype: torch.dtype) -> str:
    if device.type != "cuda" or dtype == torch.float64:
        return "reference"
    if importlib.util.find_spec("triton") is None:
        notice("Triton is not installed, so the experts run on the slow reference kernels.")
        return "reference"
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 0):
        notice("Triton needs an Ampere GPU or a newer one, so the experts run on the slow reference kernels.")
        return "reference"
    is_hopper = capability == (9, 0) and torch.version.hip is None
    return "hopper" if is_hopper and dtype in (torch.bfloat16, torch.float16) else "triton"
