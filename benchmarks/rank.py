"""Time the trainer's own step as one rank of many, alone on one GPU, and print one line of JSON.

    python benchmarks/rank.py qwen3_30b_a3b --world-size 8 --optimizer.state_dtype bfloat16
    python benchmarks/rank.py qwen3_30b_a3b --world-size 8 --link 350 --kernels 30 --model.n_layers 6
    python benchmarks/rank.py qwen3_30b_a3b --world-size 8 --link 350 --skew 2 --parallelism.even_load false

The other ranks and the links are simulated: `links.py` says how. Sequences have 4,096 tokens of the built-in text,
with a causal mask, and a step has 64 for each rank. The layout is the one that a run would choose. Any setting of
`dropless train` changes these. Under FSDP the gathered weights are copies of one shard, so routing is not realistic.
"""

import argparse
import collections
import gc
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from links import simulated_links
from torch.profiler import ProfilerActivity

from dropless.models.initial import initial_box
from dropless.parallel import ParallelModel
from dropless.tools.trace import alone_as
from dropless.train.build import build_model, initialize
from dropless.train.cluster.launch import local_device, showing_notices
from dropless.train.inputs import job_data, job_tokenizer, step_microbatches
from dropless.train.job import Job
from dropless.train.optimizer import build_optimizer
from dropless.train.plan import planned_job
from dropless.train.settings import build_config
from dropless.train.settings.arguments import read_arguments
from dropless.train.step import train_step

SETTINGS = {"training.seq_len": 4096, "model.attention_mask": "causal", "optimizer.lr": 1e-5}
SEQUENCES = 64
PROFILED_MICROBATCHES = 24
DEVICE = local_device()


def stepper(job: Job) -> Callable[[int], float]:
    """A function that takes a step of at most so many microbatches, and returns its loss."""
    data, model = job_data(job, job_tokenizer(job)), build_model(job, DEVICE)
    initialize(job, model)
    fill_other_ranks_rows(model, job.config.debug.seed)
    optimizer, microbatches = build_optimizer(model, job.config), step_microbatches(job, data, 0, model)
    return lambda count: train_step(model, optimizer, microbatches[:count], job.config.optimizer.lr).loss.item()


@torch.no_grad()
def fill_other_ranks_rows(model: ParallelModel, seed: int) -> None:
    for name, parameter in model.module.named_parameters():
        if (home := model.homes[name]).scattered:
            for piece in home.computed.pieces(primary=True):
                parameter[piece.local] = initial_box(model.params[name], seed, name, piece.whole, DEVICE)


def measure(job: Job, steps: int, kernels: int) -> dict[str, Any]:
    step, training = stepper(job), job.config.training
    for count in (1, 1, PROFILED_MICROBATCHES):  # to compile, to capture, and to bring the card to its steady clock
        step(count)
    gc.collect()
    gc.disable()  # as the trainer has it
    start = time.perf_counter()
    losses = [step(job.microbatches) for _ in range(steps)]
    seconds = (time.perf_counter() - start) / steps
    gc.enable()
    figures: dict[str, Any] = {
        "tokens_per_s": round(training.global_batch_size * training.seq_len / job.layout.world_size / seconds),
        "busy": None,
        "peak_gib": None,
        "step_s": round(seconds, 3),
        "loss": round(losses[-1], 4),
    }
    if DEVICE.type == "cuda":
        figures["peak_gib"] = round(torch.cuda.max_memory_reserved() / 2**30, 1)
        figures["allocated_gib"] = round(torch.cuda.max_memory_allocated() / 2**30, 1)
        figures["busy"] = round(busy_share(lambda: step(PROFILED_MICROBATCHES), kernels), 4)
    return figures


def busy_share(step: Callable[[], float], rows: int) -> float:
    """The share of a step in which some kernel runs. Prints the costliest kernels."""
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.device_type().name == "CUDA"]
    spans = sorted((event.start_ns(), event.start_ns() + event.duration_ns(), event.name()) for event in events)
    busy, reached = 0, spans[0][0]
    spent, calls = collections.Counter[str](), collections.Counter[str]()
    for start, end, name in spans:
        busy, reached = busy + max(0, end - max(start, reached)), max(end, reached)
        spent[name] += end - start
        calls[name] += 1
    for name, nanoseconds in spent.most_common(rows):
        print(f"{nanoseconds / 1e6:8.2f} ms {nanoseconds / busy:6.1%} {calls[name]:6}x {name[:80]}", file=sys.stderr)
    return busy / (reached - spans[0][0])


def main(arguments: list[str]) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("--world-size", type=int, required=True)
    parser.add_argument("--link", type=float, metavar="GBPS", help="a link's rate each way; by default, no link time")
    parser.add_argument("--skew", type=float, metavar="X", help="give this rank X times an even load (peer dispatch)")
    parser.add_argument("--steps", type=int, default=2, help="timed steps")
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="list the N costliest kernels on stderr")
    options, rest = parser.parse_known_args(arguments)
    settings = SETTINGS | {"training.global_batch_size": SEQUENCES * options.world_size} | read_arguments(rest)
    with showing_notices():
        job = planned_job(build_config(settings), options.world_size)
        with alone_as(0, options.world_size), simulated_links(options.link, options.skew):
            figures = measure(job, options.steps, options.kernels)
    how = {
        "simulated_link_gbps": options.link,
        "device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU",
        "layout": str(job.layout),
        "microbatch": job.config.training.local_batch_size,
        "activation_checkpoint": job.execution.checkpointing,
        "keep_gathered": job.execution.keep_gathered,
        "even_load": job.layout.expert > 1 and job.execution.lends(job.execution.dispatch != "collective"),
    }
    print(json.dumps(figures | how), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
