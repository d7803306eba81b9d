"""Time a layer's first step in a new process: with empty kernel caches, and again with the caches that it filled.

python benchmarks/first_step.py                  the olmoe shape of docs/performance.md
python benchmarks/first_step.py fine --ranks 4   four processes fill one cache at once

Importing torch and making the tensors are not timed. The caches are in a temporary folder.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from layer import SHAPES, shape_named

import dropless


def first_step_seconds(shape: tuple[int, ...]) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = dropless.MoE(*shape[1:], normalize=True, device=device, dtype=torch.bfloat16)
    x = torch.randn(shape[:2], device=device, dtype=torch.bfloat16, requires_grad=True)
    x.sum().item()
    start = time.perf_counter()
    layer(x).sum().backward()
    x.grad.sum().item()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", nargs="?", default="olmoe", help=f"{', '.join(SHAPES)}, or five sizes with commas")
    parser.add_argument("--ranks", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(DROPLESS_CACHE=f"{folder}/dropless", TRITON_CACHE_DIR=f"{folder}/triton")
        for state in ("cold", "cached"):
            spawn = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(arguments.ranks, spawn, max_tasks_per_child=1) as processes:
                seconds = processes.map(first_step_seconds, [shape_named(arguments.shape)] * arguments.ranks)
                print(f"{state}: {max(seconds):.2f} s", flush=True)


if __name__ == "__main__":
    main()
