"""A LoRA run from its first step to its exports."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dropless import DroplessError, Trainer, load_model
from dropless.train.export import export
from tests.data.corpora import save_tokenizer
from tests.models.tiny import assert_same_logits, edit_config, load_in_transformers, saved, some_tokens
from tests.train.runs.jobs import final_state
from tests.tuning.adapted import load_in_peft, started, with_peft


def tune(base, run, settings=(), **options):
    text = some_tokens()[:, :17]
    given = {"model.from_pretrained": base, "job.dump_folder": run, "lora.rank": 4, "training.steps": 2}
    given |= {"optimizer.lr": 0.01, "training.local_batch_size": 2, "model.vocab_size": 259}
    data = [{"tokens": row[:-1], "labels": row[1:]} for row in text]
    trainer = Trainer(None, given | dict(settings), data=data, **options)
    trainer.fit()
    return trainer


@pytest.fixture
def base(tmp_path):
    saved("qwen3_moe", tmp_path / "base", vocab_size=259)
    return tmp_path / "base"


@pytest.mark.parametrize("frozen", [None, "nf4"])
def test_the_exports_and_the_loaded_run_give_its_logits(base, tmp_path, frozen):
    model = tune(base, run := tmp_path / "run", {"quantize.frozen": frozen}).model
    weights = [name for name in final_state(run) if name.startswith("model/")]
    assert all(".lora." in name for name in weights)
    with pytest.raises(AssertionError):
        assert_same_logits(model, load_in_transformers(base))
    export(run, tmp_path / "merged", dtype="float32")
    assert_same_logits(model, load_in_transformers(tmp_path / "merged"))
    torch.testing.assert_close(load_model(run)(some_tokens()), model(some_tokens()))
    if frozen is None:
        export(run, tmp_path / "adapter", dtype="float32", adapter=True)
        assert_same_logits(model, load_in_peft(base, tmp_path / "adapter"))
        edit_config(base, num_experts_per_tok=1)
        with pytest.raises(DroplessError, match=r"now has another model\.top_k"):
            export(run, tmp_path / "other", adapter=True)


def test_a_moved_base_is_taken_and_a_changed_one_refused(base, tmp_path, monkeypatch):
    with_peft(base).save_pretrained(tmp_path / "start")
    run, start = tmp_path / "run", {"lora.from_pretrained": tmp_path / "start"}
    with pytest.raises(DroplessError, match="holds an adapter"):
        tune(base, tmp_path / "start", start)
    expected = tune(base, run, start).model(some_tokens())
    shutil.rmtree(tmp_path / "start")
    moved = base.rename(tmp_path / "moved")
    monkeypatch.chdir(base.parent)
    with pytest.raises(DroplessError, match=r"its base, .* is gone"):
        tune(base.name, run, start)
    with pytest.raises(DroplessError, match="needs its base model"):
        load_model(run)
    export(run, tmp_path / "adapter", adapter=True)  # which needs no base
    torch.testing.assert_close(load_model(run, base=moved)(some_tokens()), expected)
    assert tune(moved, run, start | {"checkpoint.enable": True, "training.steps": 3}).checkpointing.source

    tensors = load_file(moved / "model.safetensors")
    tensors["model.norm.weight"][0] += 1
    save_file(tensors, moved / "model.safetensors", {"format": "pt"})
    for adapter in (False, True):
        with pytest.raises(DroplessError, match="trained on other weights"):
            export(run, tmp_path / "out", adapter=adapter)
    with pytest.raises(DroplessError, match="now differ"):
        tune(moved, run, {"training.steps": 4})
    with pytest.raises(DroplessError, match="only the former has LoRA"):
        tune(moved, tmp_path / "full", {"lora.rank": 0, "checkpoint.initial_load_path": run})


def test_a_weight_that_was_trained_is_not_packed_from_the_base(base, tmp_path):
    packed = {"lora.rank": 0, "quantize.frozen": "nf4", "training.freeze": ["experts"], "checkpoint.enable": True}
    tune(base, run := tmp_path / "run", packed)
    packed |= {"training.freeze": ["experts", "attention"], "checkpoint.allow_changes": ["model"], "training.steps": 3}
    for folder, start in ((run, None), (tmp_path / "branch", run)):
        with pytest.raises(DroplessError, match=r"has trained layers\.0\.attention"):
            tune(base, folder, packed | {"checkpoint.initial_load_path": start})


def test_what_an_edit_thaws_is_saved_and_is_no_adapter(base, tmp_path):
    def thaw(model):
        model.norm.requires_grad_(True)

    model = tune(base, run := tmp_path / "run", model=thaw).model
    export(run, tmp_path / "merged", dtype="float32")
    assert_same_logits(model, load_in_transformers(tmp_path / "merged"))
    with pytest.raises(DroplessError, match=r"also changed norm\.weight"):
        export(run, tmp_path / "adapter", adapter=True)


def test_new_tokens_are_learned(base, tmp_path):
    model = tune(base, run := tmp_path / "run", {"model.vocab_size": 300}).model
    assert model.output.weight.requires_grad and "model/embedding.weight" in final_state(run)
    export(run, tmp_path / "merged", dtype="float32")
    assert_same_logits(model, load_in_transformers(tmp_path / "merged"))


@pytest.mark.parametrize(
    ("added", "given", "trains"),
    [([], {}, False), (["<new>"], {}, True), (["<new>"], {"lora.train_vocabulary": False}, False)],
)
def test_new_tokens_in_spare_rows_are_learned(tmp_path, added, given, trains):
    saved("olmoe", base := tmp_path / "base", vocab_size=400)
    save_tokenizer(base)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(base)
    tokenizer.add_tokens(added)
    tokenizer.save_pretrained(base / "chat")
    settings = given | {"model.vocab_size": 400, "model.hf_assets_path": base / "chat"}
    for steps in (1, 2):  # with a resume between
        model = tune(base, tmp_path / "run", settings | {"training.steps": steps}).model
        assert torch.equal(model.output.weight, load_model(base).output.weight) != trains


def test_a_checkpoint_in_mxfp4_is_kept_as_it_is(tmp_path):
    saved("gpt_oss", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_blocks"][0] &= 0xBB  # blocks whose largest value is small
        tensors[f"{name}_scales"] = torch.randint(118, 124, (experts, rows, columns // 32), dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    model, plain = started(tmp_path, {"lora.rank": 2})[1].module, load_model(tmp_path)
    experts = model.layers["1"].moe.experts
    assert experts.gate_up.codes.nbytes == tensors["model.layers.1.mlp.experts.gate_up_proj_blocks"].nbytes
    assert torch.equal(experts.gate_up.unpacked(), plain.layers["1"].moe.experts.gate_up)
    torch.testing.assert_close(model(some_tokens()), plain(some_tokens()))


def test_a_checkpoint_in_float8_is_kept_as_it_is(base):
    tensors, expected = load_file(base / "model.safetensors"), {}
    for name in [name for name in tensors if "_proj" in name and "o_proj" not in name]:
        rows, columns = tensors[name].shape
        scales = torch.rand(-(-rows // 8), -(-columns // 8)) + 0.5
        tensors[name], tensors[f"{name}_scale_inv"] = tensors[name].to(torch.float8_e4m3fn), scales
        expected[name] = tensors[name].float() * torch.kron(scales, torch.ones(8, 8))[:rows, :columns]
    save_file(tensors, base / "model.safetensors")
    said = {"quant_method": "fp8", "weight_block_size": [8, 8], "modules_to_not_convert": ["lm_head", "o_proj"]}
    edit_config(base, quantization_config=said)
    block = started(base, {"lora.rank": 2})[1].module.layers["1"]
    assert torch.equal(block.moe.experts.down.unpacked()[2], expected["model.layers.1.mlp.experts.2.down_proj.weight"])
    assert torch.equal(block.attention.qkv.weight.unpacked()[-16:], expected["model.layers.1.self_attn.v_proj.weight"])
    assert torch.equal(block.attention.out.weight, tensors["model.layers.1.self_attn.o_proj.weight"])
