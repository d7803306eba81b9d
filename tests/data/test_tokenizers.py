import json

import pyarrow
import pyarrow.parquet
import pytest
import transformers

from dropless.data import load_tokenizer, pieces
from dropless.kernels.cross_entropy import IGNORED
from dropless.messages import DroplessError
from tests.data.corpora import open_small, prose, save_tokenizer, stream_tokens, write_jsonl


@pytest.mark.parametrize("style", ["byte_level", "metaspace", "prepend"])
def test_a_long_document_gives_the_tokens_of_the_whole_text(tmp_path, monkeypatch, style):
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 100)
    backend = save_tokenizer(tmp_path, style, bos_token={"content": "<s>"})
    text = "\n\n".join(prose(20))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    tokenizer = load_tokenizer(tmp_path)
    assert stream_tokens(tmp_path / "a.txt", tokenizer) == [0, *backend.encode(text).ids, 1]
    assert not open_small(tmp_path / "a.txt", tokenizer).batch(range(20)).document_ids.any()


def test_truncation_and_padding_saved_with_a_tokenizer_are_not_applied(tmp_path):
    backend = save_tokenizer(tmp_path, bos_token="</s>")
    documents = [*prose(1), "token"]
    expected = [token for text in documents for token in (*backend.encode(text).ids, 1)]
    backend.enable_truncation(8)
    backend.enable_padding()
    backend.save(str(tmp_path / "tokenizer.json"))
    assert stream_tokens(write_jsonl(tmp_path / "a.jsonl", documents), load_tokenizer(tmp_path)) == expected


@pytest.mark.parametrize("trained", [False, True])
def test_a_saved_tokenizer_is_read_back_by_us_and_by_transformers(tmp_path, trained):
    save_tokenizer(tmp_path)
    tokenizer, text = load_tokenizer(tmp_path if trained else None), "Āh, größe 数据\n ok"
    tokenizer.save(tmp_path / "saved")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "saved")
    assert theirs.encode(text) == tokenizer.encode(text)
    assert theirs.decode(tokenizer.encode(text)) == tokenizer.decode(tokenizer.encode(text)) == text
    assert theirs.eos_token_id == tokenizer.eos_id
    assert load_tokenizer(tmp_path / "saved").fingerprint == tokenizer.fingerprint


def test_a_tokenizer_that_is_missing_broken_or_too_large_is_refused(tmp_path, caplog):
    assert load_tokenizer(tmp_path, optional=True).name == load_tokenizer(tmp_path / "tests/assets/tokenizer").name
    assert "bytes stand in" in caplog.text
    with pytest.raises(DroplessError, match=r"holds no tokenizer\.json"):
        load_tokenizer(tmp_path)
    with pytest.raises(DroplessError, match="is not a folder here"):
        load_tokenizer("./assets/hf/missing")
    save_tokenizer(tmp_path)
    with pytest.raises(DroplessError, match=r"Set model\.vocab_size to at least 330"):
        open_small("builtin", load_tokenizer(tmp_path), vocab_size=256)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(DroplessError, match="is not a tokenizer"):
        load_tokenizer(tmp_path)


def chatml(reply="{{ m.content }}<|im_end|>", prompt=""):
    return (
        "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
        f"{{% if m.role == 'assistant' %}}{reply}{{% else %}}{{{{ m.content }}}}<|im_end|>{{% endif %}}"
        f"{{{{ '\n' }}}}{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant\n{prompt}{{% endif %}}"
    )


# The user says what the assistant will, and the assistant says its own role.
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say größe 数据"},
    {"role": "assistant", "content": "größe 数据"},
    {"role": "user", "content": "Who? größe 数据"},
    {"role": "assistant", "content": "an assistant"},
]
REPLIES = "größe 数据<|im_end|>{}an assistant<|im_end|>"
TEMPLATES = {
    "plain": (chatml(), REPLIES.format("")),
    "marked": (chatml("{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"), REPLIES.format("")),
    "last turn thinks": (chatml("{% if loop.last %}[]{% endif %}{{ m.content }}<|im_end|>"), REPLIES.format("[]")),
    "prompt thinks": (chatml(prompt="[think"), REPLIES.format("")),
}


def chat_tokenizer(folder, template):
    backend = save_tokenizer(folder, bos_token="<s>", eos_token="<|im_end|>", chat_template=template)
    return backend, load_tokenizer(folder)


@pytest.mark.parametrize("name", TEMPLATES)
def test_conversations_are_packed_with_the_loss_on_the_replies_alone(tmp_path, name):
    template, replies = TEMPLATES[name]
    backend, tokenizer = chat_tokenizer(tmp_path, template)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    tokens = theirs.apply_chat_template(CONVERSATION, return_dict=True)["input_ids"]
    path = write_jsonl(tmp_path / "a.jsonl", [CONVERSATION, CONVERSATION[:2], CONVERSATION], "messages")
    batch = open_small(path, tokenizer, seq_len=2 * len(tokens) - 1).batch([0])
    assert batch.tokens.tolist() == [(tokens * 2)[:-1]]
    assert batch.document_ids.tolist() == [[0] * len(tokens) + [1] * (len(tokens) - 1)]
    assert backend.decode(batch.labels[batch.labels != IGNORED].tolist(), False) == replies * 2


def test_conversations_read_the_same_in_other_spellings_and_from_parquet(tmp_path):
    _, tokenizer = chat_tokenizer(tmp_path, chatml())
    roles = {"system": "System", "user": "human", "assistant": "gpt"}
    write_jsonl(tmp_path / "a.jsonl", [CONVERSATION], "messages")
    write_jsonl(tmp_path / "b.jsonl", [[{"from": roles[m["role"]], "Value": m["content"]} for m in CONVERSATION]])
    write_jsonl(tmp_path / "c.jsonl", [json.dumps(CONVERSATION)], "Messages")
    pyarrow.parquet.write_table(pyarrow.table({"messages": [CONVERSATION]}), tmp_path / "d.parquet")
    first, *others = (open_small(tmp_path / f"{name}.*", tokenizer).batch(range(4)) for name in "abcd")
    assert (first.labels != IGNORED).any()
    assert all(other.tokens.equal(first.tokens) and other.labels.equal(first.labels) for other in others)


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, CONVERSATION, "has no chat template"),
        (chatml(), [{"role": "user"}], 'a message needs a "role" and a "content"'),
        (chatml(), CONVERSATION * 401, "more than the limit"),
        ("{{ raise_exception('roles must alternate') }}", CONVERSATION, "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", CONVERSATION, "unsafe"),
        ("{{ messages | length }}", CONVERSATION, "cannot tell where"),
    ],
)
def test_a_conversation_that_cannot_be_used_is_refused_with_its_line(tmp_path, template, messages, message):
    _, tokenizer = chat_tokenizer(tmp_path, template)
    with pytest.raises(DroplessError, match=f"a.jsonl, line 1.*{message}"):
        open_small(write_jsonl(tmp_path / "a.jsonl", [messages], "messages"), tokenizer)


@pytest.mark.hub
def test_a_published_tokenizer_and_template_give_transformers_tokens(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, theirs = load_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    tokens = theirs.apply_chat_template(CONVERSATION[1:], return_dict=True)["input_ids"]
    path = write_jsonl(tmp_path / "a.jsonl", [CONVERSATION[1:]], "messages")
    batch = open_small(path, tokenizer, seq_len=len(tokens) - 1, vocab_size=49152).batch([0])
    assert batch.tokens.tolist() == [tokens[:-1]]
    assert theirs.decode(batch.labels[batch.labels != IGNORED]) == REPLIES.format("")
