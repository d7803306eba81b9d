import json
import math

import numpy as np
import pytest
import torch

from dropless import Trainer
from dropless.tools.evaluate import evaluate
from dropless.train.settings import build_config
from tests.models import tiny
from tests.parallel.ranks import run_ranks
from tests.tools.planned import run, run_for_json
from tests.train.checkpoint.test_what_an_export_says import TEMPLATE, WORDS, write_tokenizer
from tests.train.tiny import tiny_settings

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the figures are fp32's")


def in_layouts(settings, layouts):
    return [evaluate(build_config(settings | layout)) for layout in layouts]


def test_the_figures_are_those_of_transformers_in_every_layout(tmp_path, capsys):
    theirs = tiny.saved("mixtral", folder := tmp_path / "model", vocab_size=259, eos_token_id=None)
    # Five samples, of which most tokens are the model's own favourites.
    ids = [65]
    for place in range(5 * 8):
        logits = theirs(torch.tensor([ids[place // 8 * 8 :]])).logits[0, -1]
        ids.append(int(logits.argmax()) if place % 3 else place)
    np.save(data := tmp_path / "tokens.npy", np.array(ids, np.int32))
    tokens, labels = torch.tensor(ids[:-1]).view(5, 8), torch.tensor(ids[1:]).view(5, 8)
    logits = theirs(tokens).logits
    loss, hits = torch.nn.functional.cross_entropy(logits.mT, labels).item(), (logits.argmax(-1) == labels).sum().item()
    expected = pytest.approx(
        {"loss": loss, "perplexity": math.exp(loss), "accuracy": hits / 40, "tokens": 40}, rel=1e-4
    )

    capsys.readouterr()
    assert run_for_json(capsys, f"eval {folder} --dataset {data} --training.seq_len 8") == expected
    short = run_for_json(capsys, f"eval {folder} --dataset {data}")
    whole = torch.tensor([ids])
    assert (short["tokens"], short["loss"]) == (40, pytest.approx(theirs(whole, labels=whole).loss.item(), rel=1e-4))
    samples = [whole[:, start : start + 17] for start in (0, 16, 32)]
    total = sum(theirs(sample, labels=sample).loss.item() * (sample.shape[1] - 1) for sample in samples)
    uneven = run_for_json(capsys, f"eval {folder} --dataset {data} --training.seq_len 16")
    assert (uneven["tokens"], uneven["loss"]) == (40, pytest.approx(total / 40, rel=1e-4))
    assert "Name the model first" in run(capsys, f"eval --dataset {data}", status=1)
    settings = {"model.from_pretrained": folder, "validation.dataset": str(data), "training.seq_len": 8}
    layouts = [{"parallelism.expert_parallel_degree": 2, "validation.local_batch_size": 2}]
    layouts += [{f"parallelism.{kind}_parallel_degree": 2} for kind in ("tensor", "context", "pipeline")]
    assert run_ranks(2, in_layouts, settings, layouts)[1] == [expected] * 4


@pytest.mark.parametrize(
    "more",
    [{"training.packing": "whole", "model.attention_mask": "causal"}, {"lora.rank": 2, "quantize.frozen": "nf4"}],
    ids=["whole documents", "lora"],
)
def test_a_run_gives_its_own_validation_loss(tmp_path, capsys, more):
    (data := tmp_path / "held.jsonl").write_text(
        "".join(json.dumps({"text": "-", "body": f"{n} is {n}."}) + "\n" for n in range(20))
    )
    (own := tmp_path / "own.jsonl").write_text(data.read_text().replace("is", "was"))
    more |= {"training.dataset": str(own), "training.text_column": "body", "validation.dataset": str(data)}
    result = Trainer(None, tiny_settings(tmp_path / "run", {"validation.enable": True} | more)).fit()
    capsys.readouterr()
    command = f"eval {tmp_path / 'run'} --dataset {data}"
    as_in_the_run = run_for_json(capsys, f"{command} --validation.steps 99")
    assert as_in_the_run["loss"] == pytest.approx(result.metrics["val_loss"])
    every_token = sum(len(f"{n} is {n}.") + 1 for n in range(20)) - (20 if "training.packing" in more else 1)
    assert run_for_json(capsys, command)["tokens"] == every_token
    assert "not DPO's pairs" in run(capsys, f"{command} --training.objective dpo", status=1)


def test_conversations_are_scored_whole_and_on_the_runs_own_day(tmp_path, capsys):
    template = "{{ strftime_now('w%d') }} " + TEMPLATE
    tokenizer = write_tokenizer(tmp_path / "tokenizer", [*WORDS, "<end>"], chat_template=template)
    for name, question in {"short": "hello", "long": "hello " * 40}.items():
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": "hi w3"}]
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    more = {"model.hf_assets_path": str(tokenizer), "training.dataset": str(tmp_path / "short.jsonl")}
    Trainer(None, tiny_settings(tmp_path / "run", more | {"training.template_date": "2020-02-20"})).fit()
    capsys.readouterr()
    command = f"eval {tmp_path}/run --dataset {tmp_path}/long.jsonl"
    unset, same, other = (
        run_for_json(capsys, f"{command} {flags}")
        for flags in ("", *(f"--training.seq_len 64 --training.template_date 2020-02-{day}" for day in (20, 21)))
    )
    assert unset["tokens"] == 3
    assert unset == pytest.approx(same, rel=1e-6) and unset != pytest.approx(other, rel=1e-6)

    (text := tmp_path / "text.txt").write_text("hello hi " * 50)
    alone, both = (
        run_for_json(capsys, f"eval {tmp_path}/run --training.seq_len 64 --dataset {data}")
        for data in (text, f"{tmp_path}/long.jsonl,{text}")
    )
    assert both["loss"] * both["tokens"] == pytest.approx(same["loss"] * 3 + alone["loss"] * alone["tokens"], rel=1e-5)
