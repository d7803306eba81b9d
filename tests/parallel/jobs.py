"""Tiny models of each family, with every balancing term on, and jobs made of them."""

from dataclasses import replace

import torch

from dropless.models.config import ModelConfig
from dropless.parallel import Execution, Layout
from dropless.tools.verify.compare import compare
from dropless.train.job import Job
from dropless.train.settings import build_config
from tests.parallel.ranks import run_ranks

_DENSE = ModelConfig(vocab_size=67, dim=24, n_layers=2, n_heads=4, n_kv_heads=2, head_dim=8, hidden_dim=21)
_MOE = replace(_DENSE, num_experts=8, top_k=2, expert_dim=10, aux_loss=0.1, z_loss=0.01, bias_rate=0.01)

MODELS = {
    "llama3": replace(_DENSE, rope_scaling="llama3", rope_factor=8, rope_original_length=8, pad_token_id=40),
    "llama4": replace(
        _MOE, n_layers=4, top_k=1, shared_experts=1, moe_pattern=(False, True), score="sigmoid",
        weight_before_experts=True, rope_pattern=(True, True, True, False), rope_interleaved=True, qk_norm="unit",
        attention_chunk=5, temperature_scale=0.5, temperature_span=4, attention_mask="document",
    ),
    "deepseek": replace(
        _MOE, n_layers=3, n_dense_layers=1, kv_lora_rank=12, q_lora_rank=10, qk_nope_head_dim=6, qk_rope_head_dim=4,
        v_head_dim=6, top_k=3, shared_experts=2, groups=4, top_groups=2, score="sigmoid", normalize=True,
        route_scale=2.5, attention_mask="document",
    ),
    "qwen3": replace(_DENSE, qk_norm="head", tie_embeddings=True),
    "qwen3_moe": replace(_MOE, qk_norm="head", normalize=True, tie_embeddings=True),
    "mixtral": replace(_MOE, normalize=True),
    "olmoe": replace(_MOE, qk_norm="all", clip_qkv=0.2, top_k=4),
}  # fmt: skip


def tiny_job(model, layout, *, seq_len=16, local_batch=2, accumulation=2, validation=True, **execution):
    settings = {
        "training.seq_len": seq_len,
        "training.local_batch_size": local_batch,
        "training.global_batch_size": local_batch * accumulation * layout.data_size,
        "validation.enable": validation,
    }
    model = MODELS[model] if isinstance(model, str) else model
    return Job(build_config(settings), model, layout, Execution(compile_backend="aot_eager", **execution))


def compare_on_ranks(job):
    if job.layout == Layout():
        return compare(job, torch.device("cpu"))
    return run_ranks(job.layout.world_size, compare, job, torch.device("cpu"))[0]


def assert_matches_one_process(model, layout, **options):
    """The loss, the norm, every gradient, the counts and the biases, in two steps from the same seed."""
    comparison = compare_on_ranks(tiny_job(model, layout, **options))
    assert not comparison.failures, "\n".join(map(str, comparison.failures[:8]))
    return comparison
