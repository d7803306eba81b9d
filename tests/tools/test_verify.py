"""`dropless verify` passes what is right, fails what is wrong and names it, and shrinks what is large."""

import contextlib
import io
import re

import pytest
import torch
import torch.distributed as dist

from dropless import cli, verify
from dropless.models.sizes import count_parameters
from dropless.parallel import ParallelModel, gradients, sequence
from dropless.parallel.weights import Weights
from dropless.tools.verify.shrink import shrink
from dropless.train.job import resolve
from dropless.train.settings import build_config
from tests.parallel.ranks import run_ranks

SMALL = "--model.n_layers 2 --model.dim 32 --model.vocab_size 64 --model.expert_dim 16 --training.seq_len 12"
BF16 = "--training.mixed_precision_param bfloat16"
LEAN = "--optimizer.gradient_dtype bfloat16"  # which fp32 leaves aside


def skip_the_sum_over_tensor_ranks():
    gradients._start_sum = lambda tensors, group: lambda: None


def normalise_each_part_of_the_vocabulary_alone():
    sequence.all_gather = lambda x, group, gather=sequence.all_gather: x[None] if x.ndim == 1 else gather(x, group)


def leave_gathered_weights_stale():
    def gather(weights, original=Weights.gather):
        Weights.gather = lambda _: None
        original(weights)

    Weights.gather = gather


def start_one_rank_with_another_bias():
    def initialize(model, seed, original=ParallelModel.initialize):
        original(model, seed)
        model.buffers[0].master[0] = dist.get_rank()

    ParallelModel.initialize = initialize


def put_nan_in_one_ranks_copy():
    def finish(self, original=gradients.Gradients.finish):
        original(self)
        if dist.get_rank() == 1:
            self._late[self._mesh.tensor][-1].fill_(torch.nan)

    gradients.Gradients.finish = finish


def command(arguments, fault):
    if fault is not None:
        fault()
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as ended:
        cli.main(["verify", "qwen3_moe_debug", *SMALL.split(), *arguments.split()])
    return ended.value.code, printed.getvalue()


@pytest.mark.parametrize("precision", [LEAN, BF16, f"{BF16} {LEAN}"], ids=["fp32", "bf16", "bf16 sums"])
def test_a_right_layout_passes_and_speaks_once(precision):
    (status, printed), other = run_ranks(2, command, f"--tp 2 --ep 2 {precision}", None)
    assert (status, other) == (0, (0, ""))
    for expected in ("Layout: tensor 2, expert 2", "step 1: loss", "step 2: gradient norm", "layers.", "PASSED"):
        assert expected in printed


def test_gemmas_unscaled_attention_passes_in_bf16():
    assert verify(None, {"preset": "gemma4_debug", "model.n_layers": 2, "training.mixed_precision_param": "bfloat16"})


@pytest.mark.parametrize(
    ("fault", "arguments", "named"),
    [
        (skip_the_sum_over_tensor_ranks, "", r"step 1: layers\.\d\..*(norm|router)\.weight"),
        (skip_the_sum_over_tensor_ranks, BF16, r"step 1: layers\.\d\..*(norm|router)\.weight"),
        (normalise_each_part_of_the_vocabulary_alone, "", r"step 1: \S*weight"),
        (leave_gathered_weights_stale, "--tp 1 --parallelism.keep_gathered true", r"step 2: \S*weight"),
        (start_one_rank_with_another_bias, "", r"step 1: layers\.0\.moe\.router\.selection_bias"),
        (put_nan_in_one_ranks_copy, "", r"step 1: norm\.weight"),
    ],
)
def test_a_planted_fault_fails_and_is_named(fault, arguments, named):
    results = run_ranks(2, command, f"--tp 2 --ep 2 {arguments}", fault)
    assert [status for status, _ in results] == [1, 1]
    assert re.search(f"FAILED: .* in {named}", results[0][1]), results[0][1]
    if fault is start_one_rank_with_another_bias:  # Replaying the reference's choices does not hide it.
        assert re.search("routed otherwise.*DISAGREES", results[0][1])


@pytest.mark.parametrize(
    "preset",
    [
        "moe_1b", "qwen3_0.6b", "qwen3_235b_a22b", "llama3_405b", "llama4_17bx128e", "deepseek_v3_debugmodel",
        "deepseek_v3_671b", "mixtral_8x7b", "olmoe_1b_7b", "gpt_oss_120b", "gemma4_26b_a4b", "qwen2_moe_57b_a14b",
        "glm4_moe_106b_a12b", "qwen3_5_35b_a3b", "nemotron_h_30b_a3b",
    ],
)  # fmt: skip
def test_shrinking_keeps_what_the_layout_divides(preset):
    degrees = {"parallelism.tensor_parallel_degree": 4, "parallelism.pipeline_parallel_degree": 2}
    job = resolve(build_config({"preset": preset, "training.seq_len": 4099, **degrees}), 16)
    small = shrink(job, 8_000_000, 64)
    small.layout.check(small.model, small.config.training.local_batch_size)
    assert count_parameters(small.model) <= 8_000_000
    assert str(small.layout) == str(job.layout)
    assert small.config.training.seq_len == 67
    for name in ("n_heads", "kv_heads", "num_experts", "top_k", "groups", "tie_embeddings"):
        assert getattr(small.model, name) == getattr(job.model, name)
    before, after = ({kind._replace(chunk=0, window=kind.window > 0) for kind in j.model.layers} for j in (job, small))
    assert before == after
    assert small.model.sliding_window < 67


def test_shrinking_keeps_the_stages_and_an_awkward_vocabulary():
    settings = {
        "preset": "llama3_405b",
        "model.vocab_size": 50257,
        "parallelism.tensor_parallel_degree": 8,
        "parallelism.pipeline_parallel_degree": 4,
        "parallelism.pipeline_parallel_schedule": "Interleaved1F1B",
        "parallelism.pipeline_parallel_layers_per_stage": 11,
    }
    small = shrink(resolve(build_config(settings), 32), 8_000_000, 64)
    assert len(small.layout.stages(small.model.n_layers)) == 12
    assert (small.model.n_layers, small.model.vocab_size % 8) == (21, 1)


@pytest.mark.parametrize(("include", "left"), [("layers.20.*", ()), ("attention", ("attention",))])
def test_shrinking_leaves_a_recipe_something_to_convert(include, left):
    job = resolve(build_config({"preset": "llama3_8b", "quantize.recipe": "float8", "quantize.include": include}), 2)
    assert shrink(job, 8_000_000, 64).config.quantize.include == left


def test_a_model_that_fits_is_left_as_it_is():
    job = resolve(build_config({"preset": "llama3_debugmodel"}), 1)
    assert shrink(job, 8_000_000, 64).model == job.model
