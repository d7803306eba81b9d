import dataclasses

import pytest

from dropless.models.sizes import count_parameters
from dropless.train.plan.choices import Choices
from dropless.train.plan.gpus import GPUS
from dropless.train.plan.memory import peak_memory
from dropless.train.plan.search import Estimate, ranked
from dropless.train.plan.setup import Setup
from dropless.train.plan.timing import _within_block, estimate_step
from dropless.train.settings import build_config
from tests.tools.planned import job_of, run, run_for_json

H100 = GPUS["h100"]
FILE = """
preset = "llama3_70b"
[parallelism]
data_parallel_shard_degree = 4
tensor_parallel_degree = 8
pipeline_parallel_degree = 2
pipeline_parallel_schedule = "Interleaved1F1B"
pipeline_parallel_layers_per_stage = 11
[activation_checkpoint]
mode = "full"
"""


@pytest.mark.parametrize(
    ("arguments", "world_size"),
    [
        pytest.param("deepseek_v3_671b", 2048, marks=pytest.mark.exhaustive),
        ("qwen3_30b_a3b --training.global_batch_size 240", 24),
        ("llama4_17bx16e --pp 4 --training.local_batch_size 2", 64),
        ("moe_1b", 1),
        ("llama3_8b", 1),
        ("{folder}/job.toml", 64),
    ],
)
def test_the_flags_make_train_run_the_layout_that_was_planned(capsys, tmp_path, arguments, world_size):
    (tmp_path / "job.toml").write_text(FILE)
    job = f"{arguments.format(folder=tmp_path)} --world-size {world_size}"
    plan = run_for_json(capsys, f"plan {job} --json")
    assert len(plan["layouts"]) > 1
    for entry in plan["layouts"]:
        checked = run_for_json(capsys, f"train {job} {' '.join(entry['flags'])} --dry-run")
        fields = [field for field in entry["layout"] if entry["layout"]["pipeline"] > 1 or field == "shard"]
        assert [checked["layout"][field] for field in fields] == [entry["layout"][field] for field in fields]
        assert checked["global_batch_size"] == plan["global_batch_size"]
        assert checked["activation_checkpoint"] == entry["activation_checkpoint"].split()[0]
        assert entry["memory_gib"] == pytest.approx(sum(entry["memory_parts_gib"].values()), abs=0.01)
        assert entry["fits"] == (entry["needed_gib"] <= 79) and entry["needed_gib"] > entry["memory_gib"]
    order = [(not e["fits"], e["estimated_step_seconds" if e["fits"] else "needed_gib"]) for e in plan["layouts"]]
    assert order == sorted(order)


@pytest.mark.parametrize(("preset", "world_size"), [("deepseek_v3_16b", 4), ("llama3_70b", 32)])
def test_the_shortcuts_of_the_search_lose_no_faster_layout(preset, world_size):
    choices = Choices(build_config({"preset": preset}), (), world_size, H100)
    fastest = []
    for layout in choices.layouts():
        estimates = [Estimate(setup, H100) for row in choices.variants(layout) for setup in row]
        fastest += sorted(estimate.step.seconds for estimate in estimates if estimate.fits)[:1]
    assert [estimate.step.seconds for estimate in ranked(choices, H100, 3)] == sorted(fastest)[:3]


def test_ties_fall_alike_whatever_a_process_seeds_its_hashes_with(monkeypatch):
    choices, orders = Choices(build_config({"preset": "llama3_70b"}), (), 2, H100), []
    for seed in range(3):
        monkeypatch.setattr(Estimate, "__hash__", lambda estimate, seed=seed: hash((seed, estimate.setup)))
        orders.append(ranked(choices, H100, 20))
    assert len({(estimate.needed, estimate.step.seconds) for estimate in orders[0]}) < 20
    assert orders[0] == orders[1] == orders[2]


def test_flags_are_held_and_a_file_is_only_compared(capsys, tmp_path):
    (tmp_path / "job.toml").write_text(FILE)
    flags = "--pp=2 --training.batch-size 8 --parallelism.no-keep-gathered"
    plan = run_for_json(capsys, f"plan {tmp_path}/job.toml --world-size 64 {flags} --json")
    assert plan["held"].pop("parallelism.keep_gathered") is False
    assert plan["held"] == {"parallelism.pipeline_parallel_degree": 2, "training.local_batch_size": 8}
    assert {entry["layout"]["pipeline"] for entry in plan["layouts"]} == {2}
    assert len({entry["layout"]["tensor"] for entry in plan["layouts"]}) > 1
    assert plan["as_given"]["layout"]["tensor"] == 8


def test_when_nothing_fits_it_names_a_number_of_gpus_on_which_something_does(capsys):
    plan = run_for_json(capsys, "plan llama3_70b --world-size 4 --json")
    assert not any(entry["fits"] for entry in plan["layouts"])
    needed = plan["gpus_needed"]
    assert 16 * 70e9 / 2**30 / 79 < needed <= 32
    assert run_for_json(capsys, f"plan llama3_70b --world-size {needed} --json")["layouts"][0]["fits"]
    assert f"It would on {needed} of these GPUs" in run(capsys, "plan llama3_70b --world-size 4")


def test_the_table_calls_the_time_an_estimate_and_gives_the_flags(capsys):
    flags = run_for_json(capsys, "plan qwen3_32b --world-size 16 --json")["layouts"][0]["flags"]
    table = run(capsys, "plan qwen3_32b --world-size 16")
    assert "is an estimate" in table and f"1  {' '.join(flags)}\n" in table


def test_given_figures_replace_those_of_the_kind(capsys):
    command = "plan moe_1b --world-size 1 --training.local_batch_size 4 --activation_checkpoint.mode none --json --gpu"
    roomy, small = (run_for_json(capsys, f"{command} {gpu}")["layouts"][0] for gpu in ("A100", "a100,memory=24"))
    assert roomy["fits"] and not small["fits"]
    assert roomy["estimated_step_seconds"] == small["estimated_step_seconds"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--gpu v100", "a100, h100, h200, b200"),
        ("--gpu h100,ram=40", "memory, tflops"),
        ("--gpu memory=nan", "memory=nan"),
        ("--gpu network=0", "network=0"),
        ("--gpu node=2.5", "a whole number"),
        ("--tp 3", "tensor_parallel_degree 3"),
        ("--ep 16", "expert_parallel_degree is 16"),
        ("--training.global_batch_size 7 --training.local_batch_size 2", "global_batch_size is 7"),
        ("--training.freeze nothing", "names no parameter"),
    ],
)
def test_a_mistake_is_named(capsys, arguments, words):
    assert words in run(capsys, f"plan moe_1b --world-size 8 {arguments}", status=1)


def test_a_token_crosses_the_network_once_for_each_node():
    job = job_of("qwen3_30b_a3b --ep 16 --activation_checkpoint.mode none --training.local_batch_size 1", 16)
    sent = _within_block(H100, Setup.of(job).slice, job.model.layers[0], "nothing")
    assert sent.network == pytest.approx(4 * 4096 * 2048 * 2, rel=0.01)  # Nearly every token needs the other node.


def test_bytes_cross_the_network_only_between_nodes():
    def sent(arguments, world_size):
        job = job_of(f"llama3_8b {arguments}", world_size)
        step = estimate_step(Setup.of(job), H100)
        return step.nvlink / count_parameters(job.model), step.network / count_parameters(job.model)

    # A ring sends (n - 1) / n of the whole: twice in fp32 for an all-reduce; bf16 out and fp32 back for FSDP.
    assert sent("", 1) == (0, 0)
    assert sent("--parallelism.data_parallel_replicate_degree 8", 8) == pytest.approx((8 * 7 / 8, 0))
    nvlink, network = sent("--parallelism.fsdp_reshard_after_forward never", 16)
    assert (nvlink + network, network) == pytest.approx((6 * 15 / 16, 6 * 15 / 16 / 8))
    # Kept gathered, they cross once a step, however many passes it has.
    assert sent("--parallelism.keep_gathered --training.global_batch_size 64", 8) == pytest.approx((6 * 7 / 8, 0))


def test_peer_dispatch_is_planned_only_within_nvlink_and_its_memory_ignores_the_load():
    job = job_of("qwen3_30b_a3b --ep 8 --parallelism.keep_gathered --training.local_batch_size 1", 8)
    joined, apart = Setup.of(job, domain=8), Setup.of(job, domain=4)
    assert joined.slice.peer and joined.slice.replayed and not (apart.slice.peer or apart.slice.replayed)
    assert peak_memory(joined, load=1.5) == peak_memory(joined)
    assert estimate_step(joined, H100).seconds < estimate_step(apart, H100).seconds


def test_a_slow_host_limits_a_small_model_unless_its_step_is_replayed():
    def seconds(flags):
        return estimate_step(Setup.of(job_of(f"moe_1b --training.seq_len 128 {flags}", 1)), H100).seconds

    assert seconds("") < 0.8 * seconds("--compile.cuda_graph false")
    assert not Setup.of(job_of("moe_1b --training.objective dpo", 1)).slice.replayed


def test_a_graph_is_planned_only_where_muon_has_room_beside_it():
    def estimate(flags, spare_gib):
        setup = Setup.of(job_of(f"moe_1b --training.seq_len 128 {flags}", 1))
        return Estimate(setup, dataclasses.replace(H100, memory=Estimate(setup, H100).needed / 2**30 + spare_gib))

    muon = "--optimizer.name Muon"
    tight, roomy, plain = estimate(muon, 0.01), estimate(muon, 10), estimate(f"{muon} --compile.cuda_graph false", 10)
    assert tight.fits and tight.step == plain.step and roomy.step.seconds < 0.8 * plain.step.seconds
    assert estimate("", 0.01).step == estimate("", 10).step


def test_float8_spares_what_is_thin_as_a_whole_and_not_what_is_split():
    def seconds(flags, recipe, world_size):
        job = job_of(f"{flags} --training.local_batch_size 8 --quantize.recipe {recipe}", world_size)
        return estimate_step(Setup.of(job), H100).seconds

    assert seconds("llama3_8b --tp 8", "float8", 8) == seconds("llama3_8b --tp 8", "float8_tensorwise", 8)
    assert seconds("moe_1b", "float8", 1) > seconds("moe_1b", "float8_tensorwise", 1)
