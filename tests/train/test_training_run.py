import io
import itertools
import json
import pickle
import sys
import tempfile

import pytest
import torch
import torch.nn.functional as F

from dropless import Trainer
from dropless.data import load_tokenizer, sources
from dropless.data.samples.order import shuffle
from dropless.messages import DroplessError
from dropless.models.build import build_model
from dropless.parallel import ParallelModel
from dropless.train import build
from dropless.train.cluster.launch import local_device
from dropless.train.inputs import job_data, step_microbatches
from dropless.train.optimizer import build_optimizer
from dropless.train.settings import read_config
from dropless.train.step import train_step
from tests.data.corpora import prose, write_jsonl
from tests.train.tiny import column, records, tiny_job, train_tiny


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch.tokens).flatten(0, 1), batch.labels.flatten())


def poison_steps(monkeypatch, steps, what="gradient"):
    """Make these steps' loss or one element of their gradient NaN."""
    forward_backward, count = ParallelModel.forward_backward, itertools.count(1)

    def poisoned(self, microbatches):
        loss = forward_backward(self, microbatches)
        if next(count) in steps:
            (loss if what == "loss" else self.shards[3].gradient).view(-1)[0] = float("nan")
        return loss

    monkeypatch.setattr(ParallelModel, "forward_backward", poisoned)


@pytest.mark.parametrize("local_batch_size", [4, 1])
def test_a_run_equals_a_plain_torch_loop(tmp_path, local_batch_size):
    settings = {
        "training.local_batch_size": local_batch_size,
        "training.global_batch_size": 4,
        "training.freeze": "layers.1.attention",
        "optimizer.no_decay": "norm",
        "optimizer.weight_decay": 2.0,
        "validation.enable": True,
        "validation.local_batch_size": 5,
    }
    logged = train_tiny(tmp_path / "run", settings)

    job = tiny_job(tmp_path / "run", settings)
    model, data = build_model(job.model), job_data(job, load_tokenizer(None))
    trained = {name: p for name, p in model.named_parameters() if not name.startswith("layers.1.attention")}
    groups = [{"params": [p], "weight_decay": 0.0 if "norm" in name else 2.0} for name, p in trained.items()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step, (row, lr) in enumerate(zip(logged, [0.005, 0.01, 0.01, 0.005], strict=True)):
        loss = cross_entropy(model, data.batch(range(4 * step, 4 * step + 4)))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        assert (row["loss"], row["grad_norm"], row["lr"]) == pytest.approx((loss.item(), norm.item(), lr), rel=1e-4)
        assert (row["step"], row["tokens"]) == (step + 1, (step + 1) * 64)
        assert [sum(load) for load in row["expert_load"].values()] == [64 * job.model.top_k] * 2
    held_out = data.validation.batch(range(data.validation.count()))
    assert len(held_out.tokens) % 5, "the last validation batch should be a short one"
    assert logged[-1]["val_loss"] == pytest.approx(cross_entropy(model, held_out).item(), rel=1e-4)


def test_the_first_last_due_and_validated_steps_are_logged(tmp_path, capsys):
    settings = {"training.steps": 7, "metrics.log_freq": 3, "validation.enable": True, "validation.freq": 4}
    logged = train_tiny(tmp_path / "run", settings | {"validation.steps": 1, "job.sample_prompt": "[b]2 "})
    assert [(row["step"], "val_loss" in row) for row in logged] == [
        (1, True), (3, False), (4, True), (6, False), (7, True)
    ]  # fmt: skip
    shown = capsys.readouterr().out
    assert f"step 7/7  loss {logged[-1]['loss']:.4f}" in shown
    assert "A sample from the model:\n[b]2 " in shown
    assert f"The results are in {tmp_path / 'run'}" in shown
    assert "\x1b" not in shown


def test_the_runs_config_file_reruns_it_and_the_old_metrics_are_kept(tmp_path):
    folder = tmp_path / "run"
    first = train_tiny(folder, {"debug.seed": 3, "checkpoint.enable": False})
    before = (folder / "metrics.jsonl").read_text()
    Trainer(folder / "config.toml").fit()
    assert column(records(folder), "loss") == pytest.approx(column(first, "loss"), rel=1e-6)
    assert (folder / "metrics.previous.jsonl").read_text() == before
    assert column(train_tiny(tmp_path / "other"), "loss") != pytest.approx(column(first, "loss"), rel=1e-3)


def test_more_steps_continue_a_run_past_a_torn_metrics_line(tmp_path):
    settings = {"checkpoint.enable": True, "lr_scheduler.total_steps": 6, "training.steps": 6, "balance.bias_rate": 0.1}
    unbroken = train_tiny(tmp_path / "unbroken", settings)
    train_tiny(tmp_path / "run", settings | {"training.steps": 3})
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": 0}\n{"step": 5, "lo')
    resumed = train_tiny(tmp_path / "run", settings)
    for key in ("step", "loss", "tokens", "lr"):
        assert column(resumed, key) == pytest.approx(column(unbroken, key), rel=1e-6)
    assert train_tiny(tmp_path / "run", settings) == resumed


def test_going_back_or_branching_loses_no_metrics(tmp_path):
    folder, settings = tmp_path / "run", {"checkpoint.enable": True, "checkpoint.interval": 2}
    train_tiny(folder, settings)
    before = (folder / "metrics.jsonl").read_text()
    for _ in range(2):
        assert column(train_tiny(folder, settings | {"checkpoint.load_step": 2}), "step") == [1, 2, 3, 4]
    assert (folder / "metrics.set-aside-1.jsonl").read_text() == before

    (branch := tmp_path / "branch").mkdir()
    (branch / "metrics.jsonl").write_text(before)
    start = {"checkpoint.initial_load_path": f"{folder}/checkpoint/step-2", "checkpoint.initial_load_model_only": False}
    assert column(train_tiny(branch, settings | start), "step") == [3, 4]
    assert (branch / "metrics.previous.jsonl").read_text() == before


def test_metrics_of_a_newer_format_are_left_alone(tmp_path):
    train_tiny(tmp_path / "run", {"checkpoint.enable": True})
    (tmp_path / "run" / "metrics.jsonl").write_text('{"step": 9, "format_version": 2}\n')
    with pytest.raises(DroplessError, match="newer dropless"):
        train_tiny(tmp_path / "run", {"checkpoint.enable": True, "training.steps": 5})
    assert column(records(tmp_path / "run"), "step") == [9]


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_non_finite_step_reaches_neither_weights_nor_moments_nor_bias(tmp_path, monkeypatch, what):
    job, device = tiny_job(tmp_path / "run", {"balance.bias_rate": 0.1}), local_device()
    model = build.build_model(job, device)
    build.initialize(job, model)
    optimizer = build_optimizer(model, job.config)
    batch = step_microbatches(job, job_data(job, load_tokenizer(None)), 0, model)
    live = [shard.master[()] for shard in (*model.shards, *model.buffers, *optimizer.state)]
    poison_steps(monkeypatch, {2}, what)

    changed = []
    for _ in range(3):
        before = [tensor.clone() for tensor in live]
        train_step(model, optimizer, batch, 0.01)
        changed.append({not torch.equal(old, new) for old, new in zip(before, live, strict=True)})
    assert changed == [{True}, {False}, {True}]


@pytest.mark.parametrize("dataset", ["", "*", "**/*.jsonl"])
def test_a_run_inside_its_data_folder_resumes(tmp_path, dataset):
    write_jsonl(tmp_path / "data" / "a.jsonl", prose(20))
    settings = {"training.dataset": str(tmp_path / "data" / dataset), "checkpoint.enable": True}
    folder = tmp_path / "data" / "outputs" / "run"
    folder.parent.mkdir()
    train_tiny(folder, settings | {"training.steps": 1})
    assert column(train_tiny(folder, settings | {"training.steps": 2}), "step") == [1, 2]


def test_a_broken_record_met_during_a_run_loses_no_step(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "PART_BYTES", 1)
    monkeypatch.setattr("dropless.data.opening.WINDOW_SHARDS", 1)
    files = [write_jsonl(tmp_path / "data" / f"{n}.jsonl", [letter * 200]) for n, letter in enumerate("ab")]
    settings = {"training.dataset": str(tmp_path / "data"), "training.steps": 5, "checkpoint.enable": True}
    unbroken = train_tiny(tmp_path / "unbroken", settings)
    later = files[shuffle(2, "0.0", "parts")[1]]
    sound = later.read_text()
    later.write_text(sound + "{broken\n")
    with pytest.raises(DroplessError, match=r"line 2: broken JSON.*\nStep 3 is saved in .*step-3"):  # 12 samples
        train_tiny(tmp_path / "run", settings)
    later.write_text(sound)
    resumed = train_tiny(tmp_path / "run", settings | {"checkpoint.allow_changes": "data"})
    assert column(resumed, "loss") == column(unbroken, "loss")


def test_a_run_is_saved_without_its_traces_or_a_temporary_folder(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    traces = {"profiling.save_traces_folder": str(tmp_path / "file"), "profiling.profile_freq": 4}
    monkeypatch.setattr(tempfile, "TemporaryDirectory", None)
    train_tiny(tmp_path / "run", traces | {"profiling.enable_profiling": True, "checkpoint.enable": True})
    assert "goes on without those files" in caplog.text
    assert load_tokenizer(tmp_path / "run/checkpoint/step-4/tokenizer").encode("a") == [97]


def test_skipped_steps_are_logged_and_the_run_goes_on(tmp_path, monkeypatch, capsys):
    poison_steps(monkeypatch, {2, 3, 5})
    settings = {"training.steps": 8, "metrics.log_freq": 100, "training.max_skipped_steps": 3}
    logged = train_tiny(tmp_path / "run", settings)
    assert [(row["step"], row.get("skipped"), row["grad_norm"] is None) for row in logged] == [
        (1, None, False), (2, True, True), (3, True, True), (5, True, True), (8, None, False)
    ]  # fmt: skip
    assert capsys.readouterr().out.count("skipped: ") == 3


@pytest.mark.parametrize(("limit", "poisoned", "last_step"), [(3, {3, 4, 5, 6}, 5), (1, {3}, 4)])
def test_too_many_skipped_steps_in_a_row_stop_the_run_and_save(tmp_path, monkeypatch, limit, poisoned, last_step):
    poison_steps(monkeypatch, poisoned)
    settings = {"training.steps": 20, "metrics.log_freq": 100, "training.max_skipped_steps": limit}
    with pytest.raises(DroplessError, match=rf"not finite.*last good state is in .*step-{last_step}\b"):
        train_tiny(tmp_path / "run", settings | {"checkpoint.enable": True})
    assert (tmp_path / "run" / "checkpoint" / f"step-{last_step}").is_dir()


@pytest.mark.parametrize("method", ["allocate", "forward_backward"])
def test_running_out_of_memory_says_what_to_change(tmp_path, monkeypatch, method):
    monkeypatch.setattr(
        ParallelModel, method, lambda self, *_: torch.empty(2**60, dtype=torch.int8, device=self.device)
    )
    with pytest.raises(DroplessError, match="Out of memory") as refusal:
        train_tiny(tmp_path / "run")
    assert "--training.local_batch_size 2 --training.global_batch_size 4" in str(refusal.value)
    assert "--activation_checkpoint.mode full" in str(refusal.value)


def test_the_cuda_driver_running_out_of_memory_is_explained_too(tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("cuMemAlloc_v2 failed with CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(ParallelModel, "forward_backward", fail)
    with pytest.raises(DroplessError, match="Out of memory"):
        train_tiny(tmp_path / "run")


def test_a_vocabulary_too_small_for_the_tokenizer_grows(tmp_path, caplog):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0} | {str(n): n + 1 for n in range(400)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    train_tiny(tmp_path / "run", {"model.hf_assets_path": str(tmp_path), "training.steps": 1})
    assert read_config(tmp_path / "run" / "config.toml").model.overrides["vocab_size"] == 401
    assert "grows from 320" in caplog.text


@pytest.mark.parametrize("bias_rate", [0, 0.001])
def test_a_bias_that_export_would_lose_is_announced_at_the_start(tmp_path, caplog, bias_rate):
    train_tiny(tmp_path / "run", {"balance.bias_rate": bias_rate, "training.steps": 1})
    assert ("--drop-bias" in caplog.text) == bool(bias_rate)


def test_tensorboard_gets_the_logged_figures(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logged = train_tiny(tmp_path / "run", {"metrics.enable_tensorboard": True})
    losses = events.EventAccumulator(str(tmp_path / "run" / "tb")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in losses] == [(row["step"], row["loss"]) for row in logged]


def test_without_wandb_the_run_goes_on_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert len(train_tiny(tmp_path / "run", {"metrics.enable_wandb": True})) == 4
    assert "dropless[wandb]" in caplog.text


def test_the_profiler_writes_a_trace_of_each_cycle(tmp_path):
    settings = {"profiling.enable_profiling": True, "profiling.profile_freq": 2, "profiling.profiler_warmup": 1}
    train_tiny(tmp_path / "run", settings)
    traces = sorted((tmp_path / "run" / "profile_traces").glob("*/rank0_trace.json"))
    assert [trace.parent.name for trace in traces] == ["iteration_2", "iteration_4"]
    assert any(event["name"].endswith("experts") for event in json.loads(traces[0].read_text())["traceEvents"])


def test_a_terminal_gets_a_progress_bar_and_no_control_characters_from_text(tmp_path, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setenv("TERM", "xterm")
    train_tiny(tmp_path / "[red]name\x1b]0;title\x07")
    assert "4/4" in terminal.getvalue().split("step 4/4")[1]
    assert "[red]name?]0;title?" in terminal.getvalue()


@pytest.mark.gpu
def test_memory_is_recorded_through_recomputation_and_for_that_run_alone(tmp_path):
    settings = {"profiling.enable_memory_snapshot": True, "profiling.profile_freq": 4}
    train_tiny(tmp_path, settings | {"activation_checkpoint.mode": "full", "compile.enable": False})
    snapshot = pickle.loads((tmp_path / "memory_snapshot/iteration_4/rank0_memory_snapshot.pickle").read_bytes())
    assert any(event["frames"] for event in snapshot["device_traces"][0])
    assert not torch._C._cuda_isHistoryEnabled()


@pytest.mark.gpu
def test_the_default_gpu_step_follows_fp32_and_never_waits_for_the_device(tmp_path):
    sizes = {"model.dim": 128, "model.expert_dim": 128, "training.seq_len": 128, "optimizer.lr": 1e-3}
    exact = train_tiny(tmp_path / "exact", sizes)
    fast = sizes | {"training.mixed_precision_param": None, "compile.enable": None}
    logged = train_tiny(
        tmp_path / "run", fast | {"profiling.enable_memory_snapshot": True, "profiling.profile_freq": 4}
    )
    assert column(logged, "loss") == pytest.approx(column(exact, "loss"), rel=1e-2)
    assert logged[-1]["reserved_memory_gib"] >= logged[-1]["peak_memory_gib"] > 0
    assert (tmp_path / "run" / "memory_snapshot" / "iteration_4" / "rank0_memory_snapshot.pickle").stat().st_size

    job, device = tiny_job(tmp_path / "run", fast), local_device()
    model = build.build_model(job, device)
    build.initialize(job, model)
    optimizer = build_optimizer(model, job.config)
    batch = step_microbatches(job, job_data(job, load_tokenizer(None)), 0, model)
    train_step(model, optimizer, batch, 1e-3)
    train_step(model, optimizer, batch, 1e-3)  # captures
    torch.cuda.set_sync_debug_mode("error")
    try:
        train_step(model, optimizer, batch, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
