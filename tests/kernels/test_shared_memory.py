"""Triton's kernels compile for an L40S or a GeForce, within their shared memory. No GPU is needed for that."""

import os
import subprocess
import sys
import types

import pytest
import torch

LIMIT = 99 * 1024


def zeros(*shape, trained=False):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=trained)


def experts():
    from dropless import Adapter, apply_experts
    from dropless.kernels import backend, reference
    from dropless.kernels.triton import products

    backend._choose = lambda *_: "triton"
    products.sort_pairs = reference.sort_pairs  # The host reads its result.
    x, ids = zeros(64, 2048, trained=True), torch.arange(2).repeat(64, 1)
    for rank in (0, 64):
        gate_up, down = zeros(2, 1536, 2048, trained=not rank), zeros(2, 2048, 768, trained=not rank)
        adapters = {
            name: Adapter(zeros(2, rank, of.shape[2], trained=True), zeros(2, of.shape[1], rank, trained=True))
            for name, of in (("gate_up_adapter", gate_up), ("down_adapter", down))
            if rank
        }
        apply_experts(x, gate_up, down, ids, torch.ones(64, 2), **adapters).sum().backward()


def attention():
    from dropless.kernels.triton import attention

    bounds = torch.zeros(1, 256, dtype=torch.int32)
    for dim, v_dim in ((64, 64), (128, 128), (192, 128), (256, 256)):
        q, k, v = zeros(1, 256, 4, dim), zeros(1, 256, 2, dim), zeros(1, 256, 2, v_dim)
        out, lse = attention.forward(0.1, q, k, v, bounds, bounds, None)
        attention.backward(0.1, q, k, v, *[bounds] * 4, out, lse, out)


def recurrences():
    from dropless.kernels.linear_attention import _gates
    from dropless.kernels.triton import linear_attention

    x, numbers = zeros(1, 256, 2, 128), torch.zeros(1, 256, 2)
    gates = _gates(numbers, numbers, torch.arange(256)[None], linear_attention.CHUNK)
    for delta in (True, False):
        linear_attention.backward(x, x, x, linear_attention.forward(x, x, x, gates, delta), gates, delta)


def muon():
    from dropless.kernels.triton.batched import multiply

    x = zeros(2, 512, 1024)
    multiply(multiply(x, x.mT, symmetric=True), x, x, 1, 1)


def print_needs(work):
    """Each launch compiles its kernel, and runs nothing."""
    import triton
    from triton.backends.compiler import GPUTarget

    def compile_only(kernel, *arguments, warmup, run=triton.JITFunction.run, **options):
        compiled = run(kernel, *arguments, warmup=True, **options)
        print(compiled.name, compiled.metadata.shared)

    card = types.SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    card.get_current_target = lambda: GPUTarget("cuda", 89, 32)
    triton.runtime.driver.set_active(card)
    triton.JITFunction.run = compile_only
    work()


@pytest.mark.exhaustive
@pytest.mark.parametrize("work", ["experts", "attention", "recurrences", "muon"])
def test_the_kernels_fit_the_smallest_cards(work):
    compiling = os.environ | {"TRITON_INTERPRET": "0"}
    printed = subprocess.check_output([sys.executable, __file__, work], env=compiling, text=True)
    needs = [(int(size), name) for name, size in map(str.split, printed.splitlines())]
    assert 0 < max(needs)[0] <= LIMIT, max(needs)


if __name__ == "__main__":
    print_needs(globals()[sys.argv[1]])
