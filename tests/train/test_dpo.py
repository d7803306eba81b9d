"""DPO against the installed TRL, with and without LoRA; its reference across a resume and in a layout; its rows."""

import json
import math
import types

import pytest
import torch
import transformers

from dropless import DroplessError, Trainer
from dropless.data import load_tokenizer
from dropless.data.text.record_kinds import PAIRS
from dropless.train.export import export
from dropless.train.inputs import step_microbatches
from dropless.train.preference import job_objective
from tests.data.corpora import open_small, prose, save_tokenizer
from tests.models.tiny import load_in_transformers, saved
from tests.parallel.ranks import run_ranks
from tests.train.tiny import column, records, tiny_job, tiny_settings, train_tiny
from tests.tuning.adapted import started, with_peft

DPO = {"training.objective": "dpo", "training.dpo_beta": 0.3}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def some_pairs(count):
    texts = zip(prose(count, 0, 2), prose(count, 1, 3), prose(count, 2, 1), strict=True)
    return [{"prompt": prompt, "chosen": f" {good}", "rejected": f" {bad}"} for prompt, good, bad in texts]


class Compare:
    """Moves our weights away from the reference's once the run has begun, and takes one batch's gradients."""

    def __init__(self, weights):
        self.weights = weights

    def on_start(self, trainer):
        model = trainer.engine
        model.load(lambda name, box: self.weights[name][box])
        self.loss = model.forward_backward(
            step_microbatches(trainer.job, trainer.data, 0, model, trainer.job.last_sample)
        )
        self.gradients = {shard.name: shard.gradient.clone() for shard in model.shards if shard.gradient is not None}
        self.figures = model.figures()
        trainer.stop()


@pytest.mark.parametrize("lora", [False, True], ids=["all weights, texts", "LoRA, messages"])
def test_the_loss_and_the_gradients_are_trls(lora, tmp_path):
    import datasets
    import trl

    torch.manual_seed(0)
    saved("olmoe", base := tmp_path / "base", vocab_size=330, router_aux_loss_coef=0.0)
    save_tokenizer(base, pad_token="</s>", chat_template=TEMPLATE)
    rows, theirs = some_pairs(7), with_peft(base) if lora else load_in_transformers(base)
    for row in rows if lora else ():
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        row |= {key: [{"role": role, "content": row[key]}] for key, role in roles.items()}
    for parameter in () if lora else theirs.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)

    def as_ours(folder):
        theirs.save_pretrained(folder)
        return (started(base, {"lora.from_pretrained": folder}) if lora else started(folder, {}))[1].module.state_dict()

    settings = {"model.from_pretrained": str(base), "training.dataset": write_rows(tmp_path / "pairs.jsonl", rows)}
    settings |= {"training.seq_len": 200, "training.local_batch_size": 4, "training.global_batch_size": 8}
    settings |= {"job.dump_folder": str(tmp_path / "run"), "lora.rank": 3 * lora, "lora.alpha": 5 * lora or None}
    Trainer(None, settings | DPO, callbacks=[ours := Compare(as_ours(tmp_path / "moved"))]).fit()

    config = trl.DPOConfig(tmp_path / "trl", beta=0.3, use_cpu=True, bf16=False)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(base)
    reference = None if lora else load_in_transformers(base)
    judge = trl.DPOTrainer(
        theirs, reference, config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    if lora:  # TRL takes a copy of an adapter that has been trained for the reference, and else the base.
        theirs.delete_adapter("ref")
    expected = judge.compute_loss(theirs.train(), judge.data_collator(list(judge.train_dataset)))
    expected.backward()
    assert 0 < ours.figures["reward_accuracy"] < 1 and abs(ours.loss - expected) < 1e-4
    for name, key in {"reward_margin": "rewards/margins", "reward_accuracy": "rewards/accuracies"}.items():
        assert ours.figures[name] == pytest.approx(judge._metrics["train"][key][0], abs=1e-4)
    for parameter in theirs.parameters():
        parameter.data = parameter.data if parameter.grad is None else parameter.grad
    gradients = as_ours(tmp_path / "gradients")
    for name, gradient in ours.gradients.items():
        assert (gradient - gradients[name]).norm() <= 1e-4 * gradients[name].norm(), name


def fit(settings):
    Trainer(None, settings).fit()


def test_the_reference_stays_the_first_weights_across_resumes_and_layouts(tmp_path):
    settings = DPO | {"training.dataset": write_rows(tmp_path / "pairs.jsonl", some_pairs(24)), "training.seq_len": 200}
    settings |= {"lr_scheduler.total_steps": 4, "training.global_batch_size": 4, "validation.enable": True}
    whole, cut = train_tiny(tmp_path / "whole", settings), tmp_path / "cut"
    assert whole[0]["loss"] == pytest.approx(math.log(2), abs=1e-5) and whole[-1]["loss"] < 0.6
    layout = {"training.steps": 2, "parallelism.pipeline_parallel_degree": 2}
    run_ranks(2, fit, tiny_settings(cut, settings | layout))
    alone = {"parallelism.pipeline_parallel_degree": 1}
    written = (cut / "reference.dropless.safetensors").stat().st_mtime_ns
    train_tiny(cut, settings | alone | {"training.steps": 3})
    assert (cut / "reference.dropless.safetensors").stat().st_mtime_ns == written
    (cut / "reference.dropless.safetensors").write_bytes(b"damaged")
    train_tiny(cut, settings)
    for key in ("loss", "reward_margin"):
        assert column(records(cut), key) == pytest.approx(column(whole, key), abs=2e-4)
    assert records(cut)[-1]["val_loss"] == pytest.approx(whole[-1]["val_loss"], abs=2e-4)


def test_stored_scores_outlive_other_first_weights_and_reach_a_branch(tmp_path, monkeypatch):
    settings = DPO | {"training.dataset": write_rows(tmp_path / "pairs.jsonl", some_pairs(8)), "training.seq_len": 200}
    settings |= {"training.steps": 2, "checkpoint.interval": 1}
    expected = train_tiny(run := tmp_path / "run", settings)[-1]["loss"]
    start = {"checkpoint.initial_load_path": run / "checkpoint/step-1", "checkpoint.initial_load_model_only": False}
    assert train_tiny(tmp_path / "branch", settings | start)[-1]["loss"] == expected

    monkeypatch.setattr("dropless.train.preference.initialize", lambda job, model: model.initialize(1))
    assert train_tiny(run, settings | {"checkpoint.load_step": 1})[-1]["loss"] == expected
    (run / "reference.dropless.safetensors").unlink()
    with pytest.raises(DroplessError, match=r"debug\.seed no longer gives this run's first weights"):
        train_tiny(run, settings | {"training.steps": 3})


def test_a_run_that_began_from_a_checkpoint_scores_new_pairs_with_that_one(tmp_path):
    train_tiny(first := tmp_path / "first", {"training.steps": 1})
    settings = DPO | {"training.dataset": write_rows(tmp_path / "pairs.jsonl", some_pairs(8)), "training.seq_len": 200}
    settings |= {"checkpoint.initial_load_path": first, "training.steps": 2, "lr_scheduler.total_steps": 2}
    held = write_rows(tmp_path / "held.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    validating = settings | {"validation.enable": True, "validation.dataset": held}
    expected = train_tiny(tmp_path / "whole", validating)[-1]["val_loss"]
    train_tiny(run := tmp_path / "run", settings | {"training.steps": 1})

    train_tiny(first, {"training.steps": 2})
    train_tiny(tmp_path / "other", validating | {"training.steps": 1})
    (tmp_path / "other/reference.dropless.safetensors").replace(run / "reference.dropless.safetensors")
    with pytest.raises(DroplessError, match="step-2 no longer gives this run's first weights"):
        train_tiny(run, validating)
    named = {"checkpoint.initial_load_path": first / "checkpoint/step-1", "checkpoint.enable": True}
    assert train_tiny(run, validating | named)[-1]["val_loss"] == expected


def test_new_pairs_are_not_scored_by_a_pretrained_model_that_has_changed(tmp_path):
    train_tiny(tmp_path / "first", {"training.steps": 1})
    export(tmp_path / "first", base := tmp_path / "base", drop_bias=True)
    settings = DPO | {"model.from_pretrained": base, "job.dump_folder": tmp_path / "run", "training.steps": 1}
    settings |= {"training.dataset": write_rows(tmp_path / "pairs.jsonl", some_pairs(4)), "training.seq_len": 200}
    fit(settings)
    held = write_rows(tmp_path / "held.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    settings |= {"training.steps": 2, "validation.enable": True, "validation.dataset": held}
    base.rename(tmp_path / "moved")
    export(tmp_path / "run", base)
    with pytest.raises(DroplessError, match="base no longer gives this run's first weights"):
        fit(settings)
    (tmp_path / "run/reference.dropless.safetensors").unlink()
    with pytest.raises(DroplessError, match="base no longer gives this run's first weights"):
        fit(settings)
    fit(settings | {"model.from_pretrained": tmp_path / "moved", "checkpoint.enable": True})
    assert records(tmp_path / "run")[-1]["step"] == 2


def test_the_reference_stands_still_when_more_than_adapters_train(tmp_path):
    settings = DPO | {"training.dataset": write_rows(tmp_path / "pairs.jsonl", some_pairs(8)), "training.seq_len": 200}
    settings |= {"lora.rank": 2, "lora.train_vocabulary": True, "training.freeze": "lora", "training.steps": 2}
    first, second = column(train_tiny(tmp_path / "run", settings), "reward_margin")
    assert first == pytest.approx(0, abs=1e-5) and second > 0.01


def test_an_adapter_that_the_reference_lacks_is_named(tmp_path, caplog):
    job_objective(tiny_job(tmp_path / "run", DPO | {"lora.rank": 2, "checkpoint.initial_load_path": "sft"}), None, None)
    assert "reference is the base without any adapter of sft" in caplog.text


def test_a_run_is_judged_by_its_own_loss(tmp_path, caplog):
    settings = DPO | {"training.dataset": write_rows(tmp_path / "pairs.jsonl", some_pairs(4)), "training.seq_len": 200}
    settings |= {"optimizer.lr": 0.03, "lr_scheduler.min_lr_factor": 1, "training.steps": 2}
    assert train_tiny(tmp_path / "run", settings)[-1]["loss"] < 0.6 and "diverged" not in caplog.text

    def unlearn(trainer, metrics):
        for shard in trainer.engine.shards:
            shard.master.mul_(-3 if shard.name == "norm.weight" and metrics["step"] == 3 else 1)
        trainer.engine.gather_weights()

    more = {"training.steps": 4, "optimizer.lr": 1e-6}
    with pytest.raises(DroplessError, match=r"has diverged.*last good state is in .*step-2"):
        Trainer(tmp_path / "run", more, callbacks=[types.SimpleNamespace(on_step=unlearn)]).fit()


def test_the_forms_of_a_row_mean_the_same(tmp_path):
    save_tokenizer(tmp_path / "tokenizer", chat_template=TEMPLATE)
    tokenizer, path = load_tokenizer(tmp_path / "tokenizer"), tmp_path / "pairs.jsonl"
    said = zip(("user", "assistant", "user", "assistant", "assistant"), ("a", "b", "c", "good", "bad"), strict=True)
    *asked, good, bad = ({"role": role, "content": words} for role, words in said)
    whole = {"chosen": [*asked, good], "rejected": [*asked, bad]}
    rows = [
        {"prompt": asked, "chosen": [good], "rejected": [bad]},
        {"prompt": asked, "chosen": "good", "rejected": "bad"},
    ]
    rows += [whole, whole | {"prompt": "c"}, {"prompt": "c", "chosen": "", "rejected": "bad"}]
    found = list(open_small(write_rows(path, rows), tokenizer, text_column=PAIRS, seq_len=99).streams[0].documents())
    assert found == found[:2] * 4
    trained = [[token for token, flag in zip(*side, strict=True) if flag] for side in found[:2]]
    assert [tokenizer.decode(side, special_tokens=True) for side in trained] == ["good<|im_end|>\n", "bad<|im_end|>\n"]

    faults = {
        "line 1.*'rejected'": {"prompt": "a", "chosen": "b"},
        "no column 'chosen'": {"text": "a"},
        "seq_len": whole,
    }
    for words, row in faults.items():
        with pytest.raises(DroplessError, match=words):
            open_small(write_rows(path, [row]), tokenizer, text_column=PAIRS)
