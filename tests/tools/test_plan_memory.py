"""The planner's arithmetic against a tally of the tensors that a real step holds, at real widths."""

import itertools
import random

import pytest
import torch

from dropless.models.families import get_flavor
from dropless.parallel.masters import SplitMaster
from dropless.tools.trace import alone_as, unallocated_model
from dropless.torch_private import fake_tensors
from dropless.train.optimizer import build_optimizer
from dropless.train.plan.memory import peak_memory
from dropless.train.plan.setup import Setup, Slice
from tests.tools.planned import job_of
from tests.tools.tally import tallied_step

FULL = "--activation_checkpoint.mode full"
SELECTIVE = "--activation_checkpoint.mode selective"
BY_OP = f"{SELECTIVE} --activation_checkpoint.selective_ac_option op"
COMPILED = "--compile.enable --compile.backend aot_eager_decomp_partition"
LAYERS, BATCH = "--model.n_layers", "--training.local_batch_size"
GATHERED = "--parallelism.keep_gathered"
REPLICAS = "--parallelism.data_parallel_replicate_degree"
PIPELINE = f"qwen3_32b {LAYERS} 6 --pp 2 {BATCH} 4 --parallelism.pipeline_parallel_schedule"


def masked_job(arguments, world_size):
    """With masks, attention is the kernel that the tally stands in for, and not cuDNN with its workspace."""
    flags = "--compile.enable false --model.attention_mask document --parallelism.dispatch collective"
    return job_of(f"{flags} {arguments}", world_size)


@pytest.mark.parametrize(
    ("arguments", "world_size", "rank"),
    [
        (f"moe_1b {LAYERS} 4 {COMPILED}", 1, 0),
        (f"moe_1b {LAYERS} 4 {BY_OP} --model.vocab_size 1024 {BATCH} 16", 1, 0),
        (f"olmoe_1b_7b {LAYERS} 4 {SELECTIVE} --training.mixed_precision_param float32", 1, 0),
        (f"deepseek_v3_16b {LAYERS} 3 --quantize.recipe float8_rowwise --ep 2", 2, 0),
        (f"llama3_8b {LAYERS} 3 --quantize.recipe float8", 8, 0),
        (f"llama3_8b {LAYERS} 3 --parallelism.fsdp_reshard_after_forward never", 8, 0),
        (f"llama3_70b {LAYERS} 3 {BY_OP} --tp 2 --cp 2", 64, 0),
        (f"llama3_70b {LAYERS} 3 {FULL} {BATCH} 1 {REPLICAS} 8 --training.global_batch_size 128", 64, 0),
        (f"qwen3_30b_a3b {LAYERS} 3 {FULL} {BATCH} 1", 256, 0),
        (f"llama4_17bx16e {LAYERS} 3 --ep 4 --tp 2 --etp 2 {BATCH} 1", 16, 0),
        (f"deepseek_v3_671b {LAYERS} 5 {FULL} --ep 2 --tp 2 --model.groups 1 --model.top_groups 1", 256, 0),
        (f"qwen3_30b_a3b {LAYERS} 2 --ep 8 {BATCH} 1 {GATHERED} --optimizer.state_dtype bfloat16", 8, 0),
        (f"qwen3_5_35b_a3b {LAYERS} 4 --model.vocab_size 1024 --model.num_experts 16", 1, 0),
        (f"nemotron_h_30b_a3b {LAYERS} 4 {FULL} --model.vocab_size 1024 --tp 2 --ep 8", 8, 0),
        (f"{PIPELINE} 1F1B", 16, 0),
        (f"{PIPELINE} Interleaved1F1B", 16, 15),
        (f"{PIPELINE} GPipe", 16, 15),
    ],
)
def test_the_peak_is_that_of_a_real_step(arguments, world_size, rank):
    job = masked_job(arguments, world_size)
    planned = peak_memory(Setup.of(job), pipeline_rank=rank * job.layout.pipeline // world_size)
    tallied = tallied_step(job, rank).peak
    assert planned.total == pytest.approx(tallied, rel=0.07)
    # The state is easy, and must not hide an error in the rest.
    state = planned.weights + planned.gradients + planned.optimizer
    assert planned.total - state == pytest.approx(tallied - state, rel=0.15)


@pytest.mark.parametrize(
    ("arguments", "world_size"),
    [
        ("deepseek_v3_16b --tp 4 --ep 8 --training.freeze embedding layers.1.moe.experts", 8),
        ("qwen3_30b_a3b --tp 8 --ep 2 --etp 8 --model.vocab_size 65536", 32),
        ("qwen3_1.7b", 1),
        (f"qwen3_30b_a3b --ep 8 {GATHERED} false --optimizer.gradient_dtype bfloat16", 8),
        ("deepseek_v3_16b --tp 2 --ep 4 --optimizer.name Muon", 8),
        (f"qwen3_1.7b {GATHERED}", 3),
        (f"deepseek_v3_16b --ep 4 --training.freeze embedding {GATHERED} --optimizer.state_dtype bfloat16", 8),
    ],
)
def test_the_state_is_that_of_the_real_shards(arguments, world_size):
    job = masked_job(f"{arguments} {LAYERS} 2", world_size)
    with alone_as(0, world_size):
        model = unallocated_model(job)
        with fake_tensors():
            model.allocate()
            optimizer = build_optimizer(model, job.config)

    def size(tensors):
        local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors if tensor is not None)
        return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in local})

    remainders = (shard.master.remainder for shard in model.shards if isinstance(shard.master, SplitMaster))
    weights = size([*model.module.parameters(), *remainders])
    gradients = size(shard.gradient for shard in model.shards)
    moments = size(shard.master for shard in optimizer.state if shard.name.startswith(("exp_avg", "momentum")))
    assert peak_memory(Setup.of(job))[:3] == pytest.approx((weights, gradients, moments), rel=1e-4)


@pytest.mark.parametrize(("flavor", "ranks"), [("671B", 2), ("671B", 8), ("671B", 64), ("16B", 8)])
def test_a_token_reaches_as_many_ranks_as_random_choices_do(flavor, ranks):
    model, draws = get_flavor("deepseek_v3", flavor), random.Random(0)
    group, reached = model.num_experts // model.groups, 0
    for _ in range(2000):
        groups = draws.sample(range(model.groups), model.top_groups)
        experts = [number * group + place for number, place in itertools.product(groups, range(group))]
        reached += len({expert * ranks // model.num_experts for expert in draws.sample(experts, model.top_k)})
    assert Slice(model, 1, 2000, 1, 1, ranks, 1, torch.bfloat16.itemsize, True, None).rows == pytest.approx(
        reached, 0.02
    )


def test_uneven_routing_costs_memory_only_where_experts_are_spread():
    spread, whole = (Setup.of(masked_job(f"qwen3_30b_a3b --ep {degree}", 64)) for degree in (8, 1))
    assert peak_memory(spread, load=1.5).total > 1.1 * peak_memory(spread).total
    assert peak_memory(whole, load=1.5) == peak_memory(whole)
