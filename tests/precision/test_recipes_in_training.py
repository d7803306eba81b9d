"""Recipes with parallel layouts, `dropless verify` and checkpoints."""

import re

import numpy as np
import pytest

from dropless.precision.recipes import RECIPES
from tests.parallel.ranks import run_ranks
from tests.parallel.reported import SHARD, TENSOR, logged, train_without_recompiling
from tests.tools.test_verify import command, skip_the_sum_over_tensor_ranks
from tests.train.tiny import column, train_tiny


def verify_each_recipe(fault):
    return [command(f"--tp 2 --ep 2 --quantize.recipe {recipe}", fault) for recipe in RECIPES]


def test_each_recipe_passes_verify_with_tensor_and_expert_parallelism():
    for recipe, (status, printed) in zip(RECIPES, run_ranks(2, verify_each_recipe, None)[0], strict=True):
        assert (status, recipe in printed, "PASSED" in printed) == (0, True, True), printed


def test_verify_catches_a_missing_reduction_under_each_recipe():
    for status, printed in run_ranks(2, verify_each_recipe, skip_the_sum_over_tensor_ranks)[0]:
        assert status == 1
        assert re.search(r"FAILED: .* in step 1: \S*(norm|router)\.weight", printed), printed


def test_mxfp8_trains_compiled_with_tensor_4_sharded_2_and_full_checkpointing(tmp_path):
    np.save(tmp_path / "tokens.npy", np.random.default_rng(0).integers(200, 220, 2000))
    settings = {
        "preset": "llama3_debugmodel",
        "model.dim": 128,
        "model.n_heads": 4,
        "model.hidden_dim": 128,
        "model.n_layers": 2,
        "model.vocab_size": 300,
        "training.dataset": str(tmp_path / "tokens.npy"),
        "training.seq_len": 32,
        "training.local_batch_size": 2,
        "training.global_batch_size": 4,
        "training.steps": 4,
        "optimizer.lr": 1e-2,
        "quantize.recipe": "mxfp8",
    }
    run_ranks(1, train_without_recompiling, settings | {"job.dump_folder": str(tmp_path / "one")})
    settings |= {TENSOR: 4, SHARD: 2, "activation_checkpoint.mode": "full", "compile.enable": True}
    settings |= {"compile.backend": "aot_eager", "job.dump_folder": str(tmp_path / "many")}
    run_ranks(8, train_without_recompiling, settings)
    losses = logged(tmp_path / "many", "loss")
    assert losses[-1] < 0.9 * losses[0]
    # Every shard is whole blocks, so all casts are one process's, but for those that a sum's order tips.
    assert losses == pytest.approx(logged(tmp_path / "one", "loss"), rel=1e-3)


def test_a_checkpoint_moves_between_recipes_and_high_precision(tmp_path):
    settings = {"checkpoint.enable": True, "lr_scheduler.decay_ratio": 0.0}
    unbroken = column(train_tiny(tmp_path / "unbroken", settings | {"training.steps": 8}), "loss")
    for steps, recipe in [(2, None), (4, "float8"), (6, "mxfp8"), (8, None)]:
        rows = train_tiny(tmp_path / "moved", settings | {"training.steps": steps, "quantize.recipe": recipe})
    moved = column(rows, "loss")
    assert moved[:2] == unbroken[:2] and moved[2] != unbroken[2]
    assert moved == pytest.approx(unbroken, rel=1e-2)
