"""Time the compatibility paths on a GPU, in bf16: `python benchmarks/compat.py` (needs transformers).

sdd and dsd run beside cuBLAS on the same stored blocks, as one batched product with evenly loaded experts.
transformers' experts run forward and backward with its grouped_mm and with our kernels. One JSON line for each.
"""

import argparse
import json
import statistics

import torch
from transformers import OlmoeConfig
from transformers.models.olmoe.modeling_olmoe import OlmoeExperts

import dropless.compat.transformers  # noqa: F401
from dropless import sparse

SHAPES = {  # tokens, model width, expert width, experts, top-k
    "olmoe": (16384, 2048, 1024, 64, 8),
    "qwen3-30b": (16384, 2048, 768, 128, 8),
}
BLOCKING = 128
DEVICE = "cuda"


def randn(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def milliseconds(*functions, rounds=5, calls=5):
    """Each function's median time. They take turns, so that a change of clock speed touches all alike."""
    times = [[] for _ in functions]
    for _ in range(1 + rounds):
        for function, found in zip(functions, times, strict=True):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            function()
            start.record()
            for _ in range(calls):
                function()
            end.record()
            end.synchronize()
            found.append(start.elapsed_time(end) / calls)
    return [statistics.median(found[1:]) for found in times]


def report(**figures):
    rounded = {name: round(value, 3) if isinstance(value, float) else value for name, value in figures.items()}
    print(json.dumps(rounded), flush=True)


def sparse_products(name, tokens, dim, width, experts, top_k):
    rows, per_row = tokens * top_k, width // BLOCKING
    block_rows = rows // BLOCKING
    blocks = torch.arange(block_rows * per_row, device=DEVICE, dtype=torch.int32)
    columns = blocks // (len(blocks) // experts) * per_row + blocks % per_row
    offsets = torch.arange(block_rows + 1, device=DEVICE, dtype=torch.int32) * per_row
    data = randn(len(blocks), BLOCKING, BLOCKING)
    hidden = sparse.Matrix((rows, experts * width), data, blocks // per_row, columns, offsets)
    x, w = randn(rows, dim), randn(experts * width, dim)
    batched_x, batched_w, batched_hidden = (
        x.view(experts, -1, dim),
        w.view(experts, -1, dim),
        data.view(experts, -1, width),
    )
    products = {
        "sdd": (lambda: sparse.sdd(x, w.t(), hidden), lambda: batched_x @ batched_w.mT),
        "dsd": (lambda: sparse.dsd(hidden, w), lambda: batched_hidden @ batched_w),
        "dsd, transposed": (lambda: sparse.dsd(hidden.t(), x), lambda: batched_hidden.mT @ batched_x),
    }
    for product, functions in products.items():
        ours, cublas = milliseconds(*functions)
        tflops = 2 * rows * dim * width / ours / 1e9
        report(shape=name, product=product, ms=ours, tflops=tflops, cublas_ms=cublas, share_of_cublas=cublas / ours)


def transformers_experts(name, tokens, dim, width, experts, top_k):
    config = OlmoeConfig(hidden_size=dim, intermediate_size=width, num_experts=experts, num_experts_per_tok=top_k)
    with torch.device(DEVICE):
        module = OlmoeExperts(config).bfloat16()
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    weights, ids = torch.randn(tokens, experts, device=DEVICE).softmax(1).topk(top_k)
    x, weights, upstream = randn(tokens, dim).requires_grad_(), weights.bfloat16().requires_grad_(), randn(tokens, dim)

    def step(implementation):
        config._experts_implementation = implementation
        torch.autograd.grad(module(x, ids, weights), [x, weights, *module.parameters()], upstream)

    ours, theirs = milliseconds(lambda: step("dropless"), lambda: step("grouped_mm"))
    report(shape=name, product="transformers' experts", ms=ours, grouped_mm_ms=theirs, gain=theirs / ours)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    report(device=torch.cuda.get_device_name(), torch=torch.__version__)
    sparse_products("olmoe", *SHAPES["olmoe"])
    for shape, sizes in SHAPES.items():
        transformers_experts(shape, *sizes)
