import io
import json

import pytest
import tokenizers
import torch

from dropless.messages import DroplessError
from dropless.tools.generate import generate
from tests.models import tiny


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """In bf16, a random model's likeliest token is not always the one of fp32."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def write_tokenizer(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"▁w{token}": token for token in range(67)}, "▁w0"))
    words.pre_tokenizer, words.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    words.save(str(folder / "tokenizer.json"))


def text_of(tokens):
    return " ".join(f"w{token}" for token in tokens)


@pytest.mark.parametrize("family", ["llama4", "deepseek_v3"])
def test_greedy_text_is_that_of_transformers_up_to_an_end_token(family, tmp_path, capsys):
    theirs = tiny.saved(family, tmp_path, eos_token_id=None)
    write_tokenizer(tmp_path)
    expected = theirs.generate(torch.tensor([[5, 9]]), max_new_tokens=10, do_sample=False, use_cache=False)[0].tolist()
    assert generate(tmp_path, "w5 w9", max_new_tokens=10, temperature=0) == text_of(expected)
    assert capsys.readouterr().out == text_of(expected) + "\n"
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [expected[6]]}))
    assert generate(tmp_path, "w5 w9", temperature=0) == text_of(expected[: expected.index(expected[6], 2)])


def test_a_chat_gives_the_replies_of_transformers(tmp_path, capsys, monkeypatch):
    theirs = tiny.saved("qwen3_moe", tmp_path, eos_token_id=None)
    write_tokenizer(tmp_path)
    with pytest.raises(DroplessError, match="chat template"):
        generate(tmp_path, "w5", chat=True)
    turn = "{{ {'system': 'w1', 'user': 'w2', 'assistant': 'w3'}[m.role] }} {{ m.content | trim }} w4 "
    template = "{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}w3{% endif %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    ids, replies = [1, 7, 4], []
    for question in (5, 9):
        ids += [2, question, 4, 3]
        replies.append(theirs.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)[0, -3:].tolist())
        ids += [*replies[-1], 4]
    monkeypatch.setattr("sys.stdin", io.StringIO("w5\n\nw9\n"))
    capsys.readouterr()
    generate(tmp_path, None, chat=True, system="w7", max_new_tokens=3, temperature=0)
    assert [line.strip() for line in capsys.readouterr().out.splitlines()] == list(map(text_of, replies))


def test_a_replys_headers_and_reasoning_stay_out_of_the_conversation(tmp_path, capsys, monkeypatch):
    tiny.saved("llama", tmp_path, eos_token_id=None)
    write_tokenizer(tmp_path)
    words = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    words.add_special_tokens(["▁w60"])
    words.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}w1 {{ m.content | trim }} {% endfor %}w1")
    prompts = []
    monkeypatch.setattr(
        "dropless.tools.generate.sample", lambda _, ids, **__: prompts.append(ids) or iter([60, 20, 60, 60, 30, 31])
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("w5\nw9\n"))
    capsys.readouterr()
    generate(tmp_path, None, chat=True)
    assert prompts[1] == [1, 5, 1, 30, 31, 1, 9, 1]
    assert [line.strip() for line in capsys.readouterr().out.splitlines()] == ["w20", "w30 w31"] * 2


def test_gpt_osss_roles_and_channels_are_not_printed(tmp_path, capsys, monkeypatch):
    tiny.saved("llama", tmp_path, eos_token_id=None, vocab_size=72)
    write_tokenizer(tmp_path)
    words = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    words.add_special_tokens(["<|start|>", "<|channel|>", "<|message|>", "<|end|>"])
    words.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}w1 {{ m.content }} {% endfor %}w1")
    reply = words.encode("<|channel|>w7<|message|>w20 w21<|end|><|start|>w8<|channel|>w9<|message|>w30").ids
    for length, lines in {len(reply): ["w20 w21", "w30"], len(reply) - 2: ["w20 w21"]}.items():
        monkeypatch.setattr("dropless.tools.generate.sample", lambda *_, length=length, **__: iter(reply[:length]))
        capsys.readouterr()
        assert generate(tmp_path, "w5", chat=True).strip() == lines[-1]
        assert [line.strip() for line in capsys.readouterr().out.splitlines()] == lines


def test_a_model_without_a_tokenizer_reads_bytes_and_says_so(tmp_path, caplog):
    tiny.saved("llama", tmp_path / "model", vocab_size=300)
    assert generate(tmp_path / "model", "é", max_new_tokens=5).startswith("é")
    assert "as bytes" in caplog.text


def test_a_bad_setting_is_refused_before_the_model_is_read(tmp_path):
    with pytest.raises(DroplessError, match="top-p is 2"):
        generate(tmp_path / "missing", "a", top_p=2)


def test_characters_are_printed_whole_and_cannot_drive_the_terminal(tmp_path, monkeypatch, capsys):
    tiny.saved("llama", tmp_path, vocab_size=256)
    monkeypatch.setattr("dropless.tools.generate.sample", lambda *_, **__: iter("€\r\n\x1b[2J".encode()))
    capsys.readouterr()
    assert generate(tmp_path, "5 ") == "5 €\r\n\x1b[2J"
    assert capsys.readouterr().out == "5 €\n?[2J\n"
