"""Muon against torch's on each logical matrix, in one process and in layouts; and QK-clip."""

from dataclasses import replace

import pytest
import torch

from dropless import DroplessError
from dropless.models.families import get_flavor
from dropless.optim import muon
from dropless.parallel import Execution, Layout, Microbatch, ParallelModel, matrices
from dropless.tools.verify.compare import compare
from dropless.tools.verify.update import TOLERANCE, update_errors
from dropless.train.optimizer import build_optimizer
from dropless.train.settings import build_config, with_settings
from dropless.train.step import train_step
from tests.parallel.jobs import MODELS, tiny_job
from tests.parallel.ranks import run_ranks
from tests.train.tiny import column, train_tiny

MUON, CPU, YES = {"optimizer.name": "Muon"}, torch.device("cpu"), torch.tensor(True)


def started(config, settings, layout=None, device=CPU, **execution):
    model = ParallelModel(config, layout or Layout(), device, Execution(**execution))
    model.initialize(0)
    return model, build_optimizer(model, build_config(settings))


def logical(name, tensor):
    rows = [32, 16, 16] if "qkv" in name else tensor.shape[-2] // (1 + ("gate_up" in name))
    return [matrix for stack in tensor.view(-1, *tensor.shape[-2:]) for matrix in stack.split(rows)]


@pytest.mark.parametrize("how", [{}, {"dtype": torch.bfloat16}, {"dtype": torch.bfloat16, "sum_dtype": torch.bfloat16}])
def test_steps_are_torchs_and_one_that_is_not_finite_is_skipped(how):
    model, optimizer = started(replace(MODELS["mixtral"], n_layers=1), MUON | {"optimizer.momentum": 0.8}, **how)
    start = {shard.name: shard.master[()].clone() for shard in model.shards}
    theirs = {name: tensor.clone() for name, tensor in start.items()}
    hidden = [name for name in start if name.endswith(("qkv.weight", "out.weight", "gate_up", "down"))]
    parts = {name: logical(name, tensor) if name in hidden else [tensor] for name, tensor in theirs.items()}
    references = [
        torch.optim.Muon([m for n in hidden for m in parts[n]], 0.01, 0.1, 0.8, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs[n] for n in start if n not in hidden], 0.01, (0.9, 0.95), weight_decay=0.1),
    ]
    torch.manual_seed(0)
    for norm in (4.0, torch.nan, 0.5):
        for shard in model.shards:
            gradient = shard.gradient.normal_().mul_(norm).float() / max(norm, 1)
            pieces = logical(shard.name, gradient) if shard.name in hidden else [gradient]
            for part, piece in zip(parts[shard.name], pieces, strict=True):
                part.grad = piece
        optimizer.step(0.01, torch.tensor(norm), torch.tensor(norm).isfinite())
        for reference in references if norm > 0 else ():
            reference.step()
    for shard in model.shards:
        error = (shard.master[()] - theirs[shard.name]).norm() / (theirs[shard.name] - start[shard.name]).norm()
        assert error < (1e-2 if shard.name in hidden else 1e-4) and not shard.gradient.any(), shard.name


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
def test_a_gpus_steps_are_torchs(compile):
    model, _ = started(MODELS["mixtral"], {}, device="cuda", dtype=torch.bfloat16, compile=compile)
    assert max(update_errors(model, build_config(MUON)).values()) < TOLERANCE


def test_tables_that_are_looked_up_stay_with_adamw():
    config = replace(get_flavor("gemma4", "debugmodel"), n_layers=1, layer_input_dim=4)
    model = ParallelModel(
        config, Layout(), CPU, Execution(), edit=lambda model: model.add_module("places", torch.nn.Embedding(4, 4))
    )
    state = {shard.name for shard in build_optimizer(model, build_config(MUON)).state}
    assert {"exp_avg/layer_inputs.table", "exp_avg/places.weight"} <= state
    assert "momentum_buffer/layer_inputs.projection.weight" in state


LAYOUTS = [
    ("deepseek", Layout(replicate=2, shard=2, expert=2), {}),
    ("llama4", Layout(shard=2, tensor=2, expert_tensor=2), {"keep_gathered": True}),
    (replace(MODELS["mixtral"], num_experts=2), Layout(context=2, shard=2), {}),
    ("qwen3_moe", Layout(tensor=4, expert=4), {}),
    ("mixtral", Layout(shard=2, pipeline=2), {"keep_gathered": True, "dtype": torch.bfloat16}),
]


def verify_layouts():
    matrices.ROUND_ELEMENTS, counted, orthogonalize = 2000, [], muon.orthogonalize
    muon.orthogonalize = lambda batch: counted.append(batch.numel()) or orthogonalize(batch)
    for config, layout, options in LAYOUTS:
        model, _ = started(MODELS.get(config, config), {}, layout, **options)
        counted.clear()
        assert max(update_errors(model, build_config(MUON)).values()) < 1e-2, layout
        once = sum(param.size for name, param in model.params.items() if muon.suits_muon(name, param.shape))
        assert model.mesh.world.sum_(torch.tensor(sum(counted))) == 2 * once  # in two steps

    muon.orthogonalize = lambda batch: torch.cat([orthogonalize(half) for half in batch.chunk(2, 1)], 1)
    job = tiny_job(replace(MODELS["mixtral"], n_layers=1), Layout(shard=4), accumulation=1, validation=False)
    (failure,) = compare(replace(job, config=with_settings(job.config, MUON)), CPU).failures
    assert "Muon" in failure.name

    model, _ = started(MODELS["mixtral"], {}, Layout(shard=4, expert=4))
    experts = [shard for shard in model.shards if ".experts." in shard.name]
    torch.distributed.all_to_all_single = None  # Experts with one owner go nowhere.
    muon.Muon(model, experts, momentum=0.9, weight_decay=0, max_norm=1).step(0.1, YES.float(), YES)


def test_each_matrix_is_orthogonalised_whole_and_once_in_any_layout():
    run_ranks(4, verify_layouts)


def test_a_resumed_run_is_the_same(tmp_path):
    settings = MUON | {"lr_scheduler.total_steps": 4}
    train_tiny(tmp_path / "cut", settings | {"training.steps": 2})
    cut, whole = (column(train_tiny(tmp_path / name, settings), "loss") for name in ("cut", "whole"))
    assert cut == whole and whole[-1] < whole[0]


def clip_heads(config, layout, execution):
    """The peaks of the first layer, whose input the clipping does not change."""
    tokens = torch.randint(67, (2, 12), generator=torch.Generator().manual_seed(0))
    batch = Microbatch(tokens, tokens, (torch.arange(12) // 5).repeat(2, 1))

    def peaks(model):
        seen, attention = [], model.module.layers["0"].attention
        watch, attention.watch = attention.watch, lambda q, k, *_: seen.append((q, k)) or q
        if layout.tensor == 1:
            model.module(tokens, document_ids=batch.document_ids)
        else:
            model.forward_backward([batch])
        attention.watch, (q, k), ids = watch, seen[0], batch.document_ids[0]
        logits = torch.einsum("bqhd,bkhd->hbqk", q, k.repeat_interleave(q.shape[2] // k.shape[2], 2)) * attention.scale
        return logits.where((ids[:, None] == ids).tril(), -torch.inf).amax((1, 2, 3)).detach()

    limit = float(peaks(started(config, {})[0]).quantile(0.5))
    model, optimizer = started(config, {"optimizer.qk_clip": limit}, layout, **execution)
    before = peaks(model)
    train_step(model, optimizer, [batch], 0.0)
    torch.testing.assert_close(peaks(model), before.clamp(max=limit), rtol=1e-4, atol=0)


def test_qk_clip_brings_the_heads_above_the_limit_down_to_it():
    compiled = {"compile": True, "compile_backend": "aot_eager", "checkpointing": "full"}
    clip_heads(replace(MODELS["llama3"], n_layers=1), Layout(), compiled)
    run_ranks(2, clip_heads, MODELS["deepseek"], Layout(tensor=2), {})
    with pytest.raises(DroplessError, match="normed"):
        started(MODELS["qwen3"], {"optimizer.qk_clip": 100})
