"""What a LoRA run chooses, or refuses, on GPUs that mocks stand in for."""

import pytest

from dropless import DroplessError
from dropless.train.cluster import agreement, ranks
from dropless.train.plan import planned_job
from dropless.train.plan.choices import with_gpu_defaults
from dropless.train.plan.fitting import advice_when_out_of_memory, check_fit
from dropless.train.plan.gpus import GIB
from dropless.train.plan.memory import state_bytes
from dropless.train.plan.setup import Setup
from dropless.train.settings import build_config
from dropless.train.settings.arguments import read_arguments
from tests.tools.planned import job_of, run_for_json
from tests.tuning.adapted import held_bytes

QWEN = "--model.name qwen3 --model.flavor 30B-A3B --model.n_layers 12 --lora.rank 16"


@pytest.fixture
def on_a_card(monkeypatch):
    def choose(arguments, gib):
        monkeypatch.setattr(ranks, "cards", lambda _: [ranks.Card("node", "0", "NVIDIA L4", gib * GIB)])
        monkeypatch.setattr(agreement, "world_size", lambda: 1)
        job = planned_job(with_gpu_defaults(build_config(read_arguments(arguments.split()))), 1)
        check_fit(job)
        return job

    return choose


def test_a_run_shrinks_to_its_card_or_names_the_flag_that_fits(on_a_card, caplog, capsys):
    roomy, tight = on_a_card(QWEN, 79), on_a_card(QWEN, 19)
    assert (roomy.execution.checkpointing, roomy.config.optimizer.offload) == ("none", None)
    assert (tight.execution.checkpointing != "none", tight.config.optimizer.offload) == (True, True)
    assert tight.config.training.local_batch_size < tight.config.training.global_batch_size == 8
    assert (tight.config.optimizer.lr, tight.model.aux_loss) == (2e-4, 0)
    with pytest.raises(DroplessError, match=r"does not fit.* would fit with --quantize.frozen nf4\.$"):
        on_a_card(QWEN, 11)
    on_a_card(f"{QWEN} --quantize.frozen nf4", 11)
    assert "may run out" not in caplog.text
    plan = run_for_json(capsys, f"plan {QWEN} --world-size 1 --gpu a100,memory=20 --json")["layouts"][0]
    assert plan["fits"] and "--optimizer.offload" in plan["flags"]


def test_cards_without_nvlink_need_no_room_for_peer_dispatch(monkeypatch):
    flags = "--lora.rank 16 --quantize.frozen nf4 --training.local_batch_size 1 --activation_checkpoint.mode full"
    job = job_of(f"mixtral_8x7b --ep 4 --training.seq_len 4096 {flags}", 4)

    def check_on(name):
        monkeypatch.setattr(ranks, "cards", lambda _: [ranks.Card("node", str(n), name, 15 * GIB) for n in range(4)])
        check_fit(job)

    check_on("NVIDIA RTX A4000")
    with pytest.raises(DroplessError, match="does not fit"):
        check_on("NVIDIA A100")


@pytest.mark.parametrize("lends", [True, False])
def test_running_out_of_memory_names_lending_where_it_is_on(lends):
    job = job_of(f"qwen3_moe_debug --ep 2 --parallelism.even_load {str(lends).lower()}", 2)
    with pytest.raises(DroplessError, match="Out of memory") as refusal, advice_when_out_of_memory(job):
        raise MemoryError
    assert ("--parallelism.even_load false" in str(refusal.value)) == lends


@pytest.mark.parametrize("frozen", ["off", "mxfp4", "float8"])
def test_the_plan_counts_the_bytes_that_a_model_holds(frozen):
    sizes = "--model.dim 128 --model.expert_dim 128 --model.n_layers 2 --model.num_experts 8 --model.vocab_size 64"
    job = job_of(f"qwen3_moe_debug {sizes} --model.top_k 2 --lora.rank 8 --quantize.frozen {frozen}", 1)
    assert state_bytes(Setup.of(job)) == pytest.approx(held_bytes(job), rel=0.002)
