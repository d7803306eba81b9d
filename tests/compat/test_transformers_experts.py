"""transformers' models with our experts, against the same models with their own."""

import copy
import importlib
import inspect
import pickle
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import dropless.compat.transformers
from dropless.messages import DroplessError
from tests.sparse.cases import assert_near

COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 40},
    "olmoe": {"num_experts": 4},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 16,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "gpt_oss": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 24},
    "llama": {},
}


def build(family, implementation, **changes):
    config = AutoConfig.for_model(family, **(COMMON | FAMILIES[family] | changes))
    return AutoModelForCausalLM.from_config(config, experts_implementation=implementation)


def logits_and_gradients(model, tokens):
    model.zero_grad()
    output = model(tokens, labels=tokens)
    output.loss.backward()
    return {"logits": output.logits} | {name: weight.grad for name, weight in model.named_parameters()}


def experts_of(model):
    return model.model.layers[-1].mlp.experts


@pytest.mark.parametrize(
    ("family", "activation"),
    [
        *((family, "silu") for family in ("mixtral", "qwen3_moe", "olmoe", "deepseek_v3", "gpt_oss")),
        *(
            ("mixtral", name)
            for name in ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "relu2", "swish")
        ),
    ],
)
def test_logits_and_gradients_are_transformers_own(family, activation):
    model, tokens = build(family, "eager", hidden_act=activation), torch.randint(64, (2, 9))
    expected = logits_and_gradients(model, tokens)
    model.set_experts_implementation("dropless")
    for name, result in logits_and_gradients(model, tokens).items():
        assert_near(result, expected[name], torch.float32)


class Config(transformers.PreTrainedConfig):
    """Whatever a class of experts asks for, with limits that matter."""

    def __getattr__(self, name):
        answers = {"act": "silu", "limits": [0.8], "limit": 0.8, "alpha": 1.702, "eps": 1e-5, "experts": 4}
        for pattern, answer in (answers | {"size|dim": 16}).items():
            if re.search(pattern, name) and not name.startswith("_"):
                return answer
        raise AttributeError(name)


def unusual_experts():
    """The models whose experts have a gate of their own, or anything else that the decorator must be told."""
    files = sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py"))
    unusual = re.compile(r"def _apply_gate|@use_experts_implementation\(")
    return [path.parent.name for path in files if unusual.search(path.read_text()) and "inkling" not in path.name]


@pytest.mark.parametrize("model", unusual_experts())
def test_biases_clamps_and_norms_are_transformers_own(model):
    source = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    (kind,) = {kind for kind in vars(source).values() if inspect.isclass(kind) and hasattr(kind, "_apply_gate")}
    experts = kind(Config(), *[0] * ("layer_idx" in inspect.signature(kind.__init__).parameters))
    for weight in experts.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    x, ids, weights = torch.randn(9, 16), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    leaves, dy = [x.requires_grad_(), weights.requires_grad_(), *experts.parameters()], torch.randn(9, 16)

    def results(implementation):
        experts.config._experts_implementation = implementation
        y = experts(x, ids, weights)
        return y, *torch.autograd.grad(y, leaves, dy)

    for found, expected in zip(results("dropless"), results("eager"), strict=True):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("recipe", ["float8", "float8_blockwise"])
@pytest.mark.parametrize("implementation", ["eager", "dropless"])
def test_convert_reaches_the_experts(recipe, implementation):
    plain, inputs = experts_of(build("gpt_oss", implementation)), (torch.rand(50, 4).topk(2).indices, torch.rand(50, 2))
    for bias in (plain.gate_up_proj_bias, plain.down_proj_bias):
        torch.nn.init.normal_(bias)
    converted, x, dy = copy.deepcopy(plain), torch.randn(50, 32), torch.randn(50, 32)
    assert dropless.convert(converted, recipe) == [""]

    def results(experts):
        y = experts(x, *inputs)
        return y, *torch.autograd.grad(y, list(experts.parameters()), dy)

    with dropless.precision.weights_unchanged(converted):
        found = results(converted)
    assert all(map(torch.equal, found, results(pickle.loads(pickle.dumps(converted)))))
    for ours, expected in zip(found[:4], results(plain)[:4], strict=True):
        assert 1e-3 < (ours - expected).norm() / expected.norm() < 0.1


def test_a_loaded_model_runs_our_kernels_on_its_own_weights_and_generates(tmp_path):
    original, prompt = build("mixtral", "eager").eval(), torch.tensor([[1, 5, 9]])
    original.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="dropless")
    assert torch.equal(*(m.generate(prompt, max_new_tokens=4, do_sample=False) for m in (model, original)))

    experts = experts_of(model)
    y = experts(torch.randn(3, 32), torch.tensor([[0, 1]] * 3), torch.rand(3, 2))
    assert "dropless" in y.grad_fn.name()
    saved = {tensor.data_ptr() for tensor in y.grad_fn.saved_tensors if tensor is not None}
    assert {experts.gate_up_proj.data_ptr(), experts.down_proj.data_ptr()} <= saved


def test_pairs_that_belong_to_another_rank_are_skipped():
    experts, x, weights = experts_of(build("mixtral", "dropless")), torch.randn(3, 32), torch.rand(3, 2)
    ids = torch.tensor([[0, 4], [4, 4], [3, 1]])
    torch.testing.assert_close(experts(x, ids, weights), experts(x, ids % 4, weights * (ids < 4)))


@pytest.mark.parametrize("family", ["olmoe", "gpt_oss"])
def test_the_experts_compile_as_one_graph(family):
    experts, inputs = (
        experts_of(build(family, "dropless")),
        (torch.randn(3, 32), torch.randint(4, (3, 2)), torch.rand(3, 2)),
    )
    torch.testing.assert_close(torch.compile(experts, fullgraph=True, backend="aot_eager")(*inputs), experts(*inputs))


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("mixtral", {"hidden_act": "mish"}, "its activation is MishActivation"),
        ("llama4_text", {}, "does not let this model's experts be replaced"),
    ],
)
def test_experts_that_we_cannot_run_are_refused_when_the_model_is_built(family, changes, reason):
    with pytest.raises(DroplessError, match=reason):
        build(family, "dropless", **changes)
    for request in ("dropless", {"": "dropless"}):
        with pytest.raises(DroplessError, match=reason):
            build(family, "eager", **changes).set_experts_implementation(request)


def test_a_gate_of_the_models_own_is_refused(monkeypatch):
    experts_class = transformers.models.mixtral.modeling_mixtral.MixtralExperts
    monkeypatch.setattr(
        experts_class, "_apply_gate", lambda self, h: self.act_fn(h.chunk(2, 1)[0].clamp(max=900)) * h.chunk(2, 1)[1]
    )
    with pytest.raises(DroplessError, match="gating function of its own"):
        build("mixtral", "dropless")


@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
@pytest.mark.parametrize("kind", ["torchao", torch.int8, torch.float8_e4m3fn])
def test_quantised_experts_are_refused_whenever_they_became_so(name, kind):
    model = build("mixtral", "dropless")
    experts = experts_of(model)
    if kind == "torchao":
        from torchao.quantization import FqnToConfig, Int8WeightOnlyConfig, quantize_  # The GPU test runs without it.

        quantize_(experts, FqnToConfig({name: Int8WeightOnlyConfig(version=2)}), filter_fn=None)
    else:
        setattr(experts, name, torch.nn.Parameter(getattr(experts, name).to(kind), requires_grad=False))
    with pytest.raises(DroplessError, match="MixtralExperts: its weights are quantised"):
        model(torch.tensor([[1, 2]]))
    model.set_experts_implementation("eager")
    with pytest.raises(DroplessError, match="its weights are quantised"):
        model.set_experts_implementation("dropless")


def test_a_dense_model_takes_the_setting():
    assert build("llama", "dropless")(torch.tensor([[1, 2]])).logits.shape == (1, 2, 64)


@pytest.mark.gpu
def test_gpu_experts_in_bf16_agree_with_transformers_in_fp32():
    model = build("qwen3_moe", "dropless", hidden_size=256, moe_intermediate_size=128, initializer_range=0.05)
    model, ids = model.cuda(), torch.rand(300, 4, device="cuda").topk(2).indices
    x, weights, upstream = (torch.randn(300, width, device="cuda").bfloat16() for width in (256, 2, 256))

    def run(dtype):
        experts = experts_of(model).to(dtype)
        inputs = [tensor.to(dtype).detach().requires_grad_() for tensor in (x, weights)]
        y = experts(inputs[0], ids, inputs[1])
        return y, *torch.autograd.grad(y, [*inputs, *experts.parameters()], upstream.to(dtype))

    results = run(torch.bfloat16)
    model.set_experts_implementation("eager")
    for result, expected in zip(results, run(torch.float32), strict=True):
        assert_near(result, expected, torch.bfloat16, roundings=3)
