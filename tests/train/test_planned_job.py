"""What a run chooses for itself on GPUs, which mocks stand in for."""

import dataclasses

import pytest

from dropless.train import plan
from dropless.train.cluster import agreement, ranks
from dropless.train.job import resolve
from dropless.train.plan.choices import with_gpu_defaults
from dropless.train.plan.gpus import GIB, GPUS, smallest_gpu
from dropless.train.settings import build_config, to_toml, with_settings
from dropless.train.settings.arguments import read_arguments
from dropless.train.settings.config import Resumed
from tests.tools.planned import job_of, run_for_json

H100, SMALL = ("NVIDIA H100 80GB HBM3", 79.2), ("NVIDIA A100-SXM4-40GB", 39.4)


def cards_of(*kinds, per_node=8):
    return [ranks.Card(f"node{n // per_node}", str(n), name, int(size * GIB)) for n, (name, size) in enumerate(kinds)]


@pytest.fixture
def chosen(monkeypatch):
    def choose(arguments, cards, edit=None):
        monkeypatch.setattr(ranks, "cards", lambda _: cards)
        monkeypatch.setattr(agreement, "world_size", lambda: len(cards))
        return plan.planned_job(with_gpu_defaults(build_config(read_arguments(arguments.split()))), len(cards), edit)

    return choose


def how(job):
    return job.layout, job.execution, job.config.training.local_batch_size, job.config.training.global_batch_size


@pytest.mark.parametrize("preset", ["qwen3_30b_a3b", "llama3_8b"])
def test_a_preset_alone_runs_as_the_plan_ranks_first_and_says_so(chosen, capsys, caplog, preset):
    flags = run_for_json(capsys, f"plan {preset} --world-size 8 --json")["layouts"][0]["flags"]
    job = chosen(preset, cards_of(*[H100] * 8))
    assert how(job) == how(job_of(" ".join([preset, *flags]), 8))
    assert job.config.training.global_batch_size == job_of(preset, 8).config.training.global_batch_size
    assert caplog.text.count("`dropless plan` ranks first for 8 x NVIDIA H100") == 1


def test_what_the_user_gave_stays(chosen):
    cards = cards_of(*[H100] * 8)
    assert chosen("qwen3_30b_a3b --ep 2", cards).layout == job_of("qwen3_30b_a3b --ep 2", 8).layout
    job = chosen("llama3_8b --training.local_batch_size 2 --activation_checkpoint.mode full", cards)
    assert (job.execution.checkpointing, *how(job)[2:]) == ("full", 2, 16)
    assert how(chosen("moe_1b", cards, edit=lambda model: None))[::2] == how(job_of("moe_1b", 8))[::2]


def test_a_resumed_run_keeps_its_microbatch_on_the_same_gpus(monkeypatch):
    monkeypatch.setattr(ranks, "cards", lambda _: cards_of(H100))
    config = build_config({"preset": "moe_1b", "training.global_batch_size": 8})
    config = with_settings(config, {"training.local_batch_size": 1, "activation_checkpoint.mode": "none"})
    resumed = dataclasses.replace(config, resumed=Resumed(1, 8, None, None))
    assert how(plan.planned_job(resumed, 1))[2:] == (1, 8) != how(plan.planned_job(config, 1))[2:]


def test_a_runs_own_settings_choose_nothing_anew(chosen, tmp_path):
    job = chosen("deepseek_v3_16b", cards_of(*[H100] * 8))
    (tmp_path / "config.toml").write_text(to_toml(job.config))
    assert how(chosen(f"{tmp_path}/config.toml", cards_of(*[SMALL] * 8))) == how(job)


@pytest.mark.parametrize("place", [0, 5])
def test_ranks_on_unequal_cards_recompute_as_the_smallest_needs(chosen, place):
    def mode(kinds):
        return chosen("qwen3_1.7b --tp 1 --training.local_batch_size 8", cards_of(*kinds)).execution.checkpointing

    assert mode([H100] * 8) == "none"
    assert mode([SMALL if n == place else H100 for n in range(8)]) == mode([SMALL] * 8) != "none"


@pytest.mark.parametrize(
    ("arguments", "gpus", "expected"),
    [("moe_1b", 1, "none"), ("qwen3_30b_a3b --model.n_layers 4", 1, "none"), ("llama3_70b --tp 1", 64, "full")],
)
def test_only_what_does_not_fit_is_recomputed(chosen, arguments, gpus, expected):
    job = chosen(f"{arguments} --training.local_batch_size 4", cards_of(*[H100] * gpus))
    assert job.execution.checkpointing == expected


def test_a_card_is_known_by_its_name_and_divided_between_its_ranks():
    assert smallest_gpu(cards_of(H100) * 4).memory == pytest.approx(79.2 / 4)
    assert smallest_gpu(cards_of(*[H100] * 8, per_node=4)).node == 4
    names = "NVIDIA H200", "NVIDIA H100 PCIe", "NVIDIA RTX A1000"
    found = [smallest_gpu(cards_of((name, 8))) for name in names]
    assert [(gpu.tflops, gpu.nvlink) for gpu in found] == [(989, 450), (989, 25), (GPUS["a100"].tflops, 25)]


def test_with_no_gpu_nothing_is_chosen(monkeypatch):
    monkeypatch.setattr(ranks, "cards", lambda _: [])
    config = build_config({"preset": "qwen3_30b_a3b"})
    assert plan.planned_job(config, 8) == resolve(config, 8)
