"""`dropless verify`: does this layout compute what one process does?"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dropless.models.build import Edit
from dropless.tools.verify.compare import Comparison, Difference, compare
from dropless.tools.verify.shrink import describe_shrinking, shrink
from dropless.train.cluster.agreement import on_every_rank, on_first_rank, rank, world_size
from dropless.train.cluster.launch import joined_ranks, local_device
from dropless.train.plan import planned_job
from dropless.train.settings import Source, load_config
from dropless.train.settings.config import Config

_SHOWN = 5  # of the parameters and biases


def verify(
    base: Source | Sequence[Source] | Config | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    model: Edit | None = None,
) -> bool:
    """Call on every rank, with `Trainer`'s arguments. The first prints the comparison, and all get the verdict."""
    config = load_config(base, settings)
    with joined_ranks(config.comm.init_timeout_seconds):
        device, asked = local_device(), planned_job(config, world_size(), model)
        job = shrink(asked, *_budget(device))
        if rank() == 0:
            precision = job.config.quantize.recipe or job.config.training.mixed_precision_param
            how = f"{'' if job.execution.compile else 'not '}compiled, recomputing {job.execution.checkpointing}"
            print(f"Layout: {job.layout}; {device.type}, {precision}, {how}")
            print(describe_shrinking(asked, job), flush=True)
            if config.training.objective == "dpo":
                print("The layouts are compared on the next-token loss, not on DPO's.", flush=True)
        comparison = compare(job, device)
        # The others wait for the report, since a launcher ends all ranks as soon as one fails.
        on_first_rank(lambda: print(_report(comparison), flush=True))
    return not comparison.failures


def _budget(device: torch.device) -> tuple[int, int]:
    """The most parameters and the longest sequence: seconds on a CPU, and room for all ranks that may share a GPU."""
    if device.type != "cuda":
        return 8_000_000, 64
    memory = min(on_every_rank(lambda: torch.cuda.get_device_properties(device).total_memory))
    return memory // (32 * (1 + min(world_size(), 8))), 512


def _report(comparison: Comparison) -> str:
    worst = sorted(comparison.tensors, key=lambda row: row.excess, reverse=True)[:_SHOWN]
    width = max(len(row.name) for row in (*comparison.totals, *worst))

    def line(row: Difference) -> str:
        values = f"{row.value:12.6g} {row.expected:12.6g} {row.error:9.1e} {row.tolerance:9.1e}"
        return f"{row.name:<{width}} {values}" + "  DISAGREES" * (row.excess > 1)

    lines = [
        f"\n{'':<{width}} {'layout':>12} {'one process':>12} {'error':>9} {'allowed':>9}",
        *map(line, comparison.totals),
        f"\nThe worst of {len(comparison.tensors)} gradients and biases, with their norms:",
        *map(line, worst),
    ]
    if not (failures := comparison.failures):
        return "\n".join([*lines, "\nPASSED: the layout computes what one process does."])
    others = f", and in {len(failures) - 1} more" if len(failures) > 1 else ""
    return "\n".join([*lines, f"\nFAILED: the layout differs from one process in {failures[0].name}{others}."])
