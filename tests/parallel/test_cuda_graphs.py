"""A step that is replayed gives the bits of one that is launched kernel by kernel."""

import functools
from dataclasses import replace

import pytest
import torch

from dropless import convert
from dropless.parallel import Execution, Layout, Microbatch, ParallelModel
from dropless.train.optimizer import build_optimizer
from dropless.train.settings import build_config
from dropless.train.step import train_step
from tests.parallel.jobs import MODELS
from tests.train.tiny import column, train_tiny

pytestmark = pytest.mark.gpu

STEPS = [(3, 2)] * 4  # microbatches, and sequences in each


def trained(family, cuda_graph, steps=STEPS, recipe=None, hook=None, settings=(), mtp_layers=0, **how):
    """Every result of the steps and of validations between them, and how often Python ran a training pass."""
    config = replace(MODELS[family], dim=64, head_dim=16, hidden_dim=96, expert_dim=48, mtp_layers=mtp_layers)
    execution = Execution(**{"dtype": torch.bfloat16, "cuda_graph": cuda_graph} | how)
    model = ParallelModel(config, Layout(), "cuda", execution, recipe and functools.partial(convert, recipe=recipe))
    model.initialize(0)
    optimizer, results, passes = build_optimizer(model, build_config(dict(settings))), [], []
    model.stages[0].register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    if hook is not None:
        model.stages[0].blocks[1].register_forward_hook(lambda _, __, x: hook(model, x))
    for number, (count, sequences) in enumerate(steps):
        torch.manual_seed(number)  # compiling draws random numbers too
        tokens = torch.randint(config.vocab_size, (count, sequences, 33))
        labels = tokens[..., 1:].where(torch.rand(count, sequences, 32) < torch.rand(()) + 0.2, -100)
        documents = (tokens[..., 1:] < 5).cumsum(-1) if config.attention_mask == "document" else [None] * count
        batches = list(map(Microbatch, tokens[..., :-1], labels, documents, labels >= 0))
        step = train_step(model, optimizer, batches, 1e-2)
        results += [step.loss, step.grad_norm, *sum(step.balance.values(), ()), *model.evaluate(batches[:1])]
        results += step.figures.values()
    results += [shard.master[()] for shard in (*model.shards, *model.buffers)]
    assert all(result.isfinite().all() for result in results)
    return results, sum(passes)


def assert_replayed(family, expected_passes=4, **options):
    expected, _ = trained(family, False, **options | {"hook": None})
    found, passes = trained(family, True, **options)
    assert passes == expected_passes
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", MODELS)
def test_each_family(family):
    assert_replayed(family)


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "float8"},
        {"recipe": "float8_blockwise", "checkpointing": "full"},
        {"recipe": "mxfp8"},
        {"recipe": "float8_rowwise", "freeze": ("embedding.weight", "layers.0.moe.experts.down")},
        {"checkpointing": "selective", "selective_option": "op"},
        {"dtype": torch.float32},
        {"sum_dtype": torch.bfloat16},
        {"compile": True, "checkpointing": "selective"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_each_way_to_compute(options):
    assert_replayed("mixtral", **options)


def test_with_muon_qk_clip_and_multi_token_prediction():
    assert_replayed("deepseek", settings={"optimizer.name": "Muon", "optimizer.qk_clip": 0.01}, mtp_layers=2)


def test_with_deterministic_algorithms(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        assert_replayed("deepseek")
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("backend", "passes"), [("triton", 4), ("reference", 12)])
def test_other_kernels(backend, passes, monkeypatch):
    monkeypatch.setenv("DROPLESS_BACKEND", backend)
    found, ran = trained("mixtral", True)
    assert ran == passes
    torch.testing.assert_close(found, trained("mixtral", False)[0], rtol=0, atol=0)


def test_other_sizes_are_captured_anew_and_other_counts_are_not():
    steps = [(3, 2)] * 3 + [(2, 2)] * 3 + [(2, 1)] * 3
    assert_replayed("mixtral", (3 + 1) + (2 + 1), steps=steps)


def test_a_hook_on_a_block_fires_at_every_microbatch():
    config = replace(MODELS["mixtral"], dim=64, head_dim=16, expert_dim=48)
    model = ParallelModel(config, Layout(), "cuda", Execution(dtype=torch.bfloat16, cuda_graph=True, compile=True))
    model.initialize(0)
    tokens, calls = torch.randint(config.vocab_size, (2, 32)), []
    for step in range(6):
        if step == 3:  # by now a graph is being replayed
            model.module.layers["1"].register_forward_hook(lambda *_: calls.append(1))
        model.forward_backward([Microbatch(tokens, tokens)] * 2)
    assert len(calls) == 3 * 2


def run_out_of_memory(*_):
    torch.empty(2**40, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("backward", [False, True])
def test_a_capture_that_does_not_fit_is_given_up(backward, caplog):
    def hook(_, x):
        if torch.cuda.is_current_stream_capturing():
            x.register_hook(run_out_of_memory) if backward else run_out_of_memory()

    assert_replayed("mixtral", 12 + backward, hook=hook, recipe="float8")
    assert "too little GPU memory for a CUDA graph" in caplog.text


def test_a_capture_that_leaves_no_room_is_given_up(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**20, 2**36))
    assert_replayed("mixtral", 12 + 1)
    assert "too little GPU memory for a CUDA graph" in caplog.text


def test_validation_that_does_not_fit_takes_the_graphs_memory():
    def hook(model, _):
        if not torch.is_grad_enabled() and model.graphs._captured is not None:
            run_out_of_memory()

    assert_replayed("mixtral", 3 + 1 + 1 + 1, hook=hook)


def test_a_run_that_validates_saves_and_resumes(tmp_path):
    settings = {"training.mixed_precision_param": None, "training.global_batch_size": 8, "training.steps": 8}
    settings |= {"validation.enable": True, "validation.freq": 2, "lr_scheduler.total_steps": 8}
    expected = train_tiny(tmp_path / "plain", settings | {"compile.cuda_graph": False})
    settings |= {"checkpoint.enable": True, "checkpoint.interval": 1}
    train_tiny(tmp_path / "replayed", settings | {"training.steps": 4})
    found = train_tiny(tmp_path / "replayed", settings)
    for key in ("loss", "grad_norm", "expert_load"):
        assert column(found, key) == column(expected, key)
    assert column(found[1::2], "val_loss") == column(expected[1::2], "val_loss")
