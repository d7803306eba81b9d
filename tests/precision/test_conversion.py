"""Which modules `convert` takes in anyone's model, what it says, and what it leaves intact."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn

import dropless
from dropless.models.build import build_model
from tests.parallel.jobs import MODELS


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Tagged(nn.Linear):
    tag = "kept"


def container(**children):
    return nn.Sequential(OrderedDict(children))


def foreign_model():
    moe = container(gate=nn.Linear(8, 2), experts=nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]))
    mlp = container(gate=nn.Linear(8, 8), output=nn.Linear(8, 8))
    block = container(attention=nn.MultiheadAttention(8, 2), moe=moe, mlp=mlp, scaled=Scaled(8, 8))
    return container(embed=nn.Embedding(11, 8), blocks=nn.ModuleList([block]), to_logits=nn.Linear(8, 11))


def test_routers_and_the_output_projection_stay_and_the_report_says_why(caplog):
    names = dropless.convert(foreign_model(), "float8")
    assert names == [f"blocks.0.{name}" for name in ("moe.experts.0", "moe.experts.1", "mlp.gate", "mlp.output")]
    for expected in (
        "blocks.*.moe.experts.* x 2",
        "blocks.0.moe.gate (a router)",
        "to_logits (the output projection)",
        "blocks.0.scaled (it has a forward method of its own)",
        "blocks.0.attention.out_proj (its parent reads its weight without calling it)",
    ):
        assert expected in caplog.text


def test_the_linear_layers_inside_a_router_stay():
    moe = container(gate=container(wg=nn.Linear(8, 2)), router_gate=nn.Linear(8, 2), experts=nn.Linear(8, 8))
    assert dropless.convert(container(moe=moe, gate=container(up=nn.Linear(8, 8)))) == ["moe.experts", "gate.up"]


def test_a_shared_module_answers_to_each_of_its_names():
    shared = nn.Linear(8, 8)
    model = container(a=shared, b=shared, c=nn.Linear(8, 8))
    assert dropless.convert(model, exclude="b") == ["c"]
    assert dropless.convert(model, include="b") == ["a"]


def test_an_exclusion_that_names_nothing_is_reported(caplog):
    dropless.convert(container(attention=nn.Linear(8, 8)), exclude="atention")
    assert "['atention'], name no linear layer" in caplog.text


def test_patterns_override_the_defaults():
    assert dropless.convert(foreign_model(), "mxfp8", include=["*.moe.*", "to_logits"], exclude="experts.1") == [
        "blocks.0.moe.gate",
        "blocks.0.moe.experts.0",
        "to_logits",
    ]


def test_a_model_of_transformers_converts_and_computes_nearly_the_same():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes))
    tokens = torch.randint(50, (2, 9))
    expected = model(tokens).logits
    names = dropless.convert(model, "float8")
    assert len(names) == 7 and "lm_head" not in names
    assert 0 < (model(tokens).logits - expected).norm() / expected.norm() < 0.05


def test_our_output_projection_is_refused_as_the_loss_would_pass_it_by():
    model = build_model(MODELS["mixtral"], seed=0)
    assert "output" not in dropless.convert(model, "float8")
    with pytest.raises(dropless.DroplessError, match=r"output \(its parent reads its weight"):
        dropless.convert(model, "float8", include="output")


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (nn.Linear(4, 4), {"recipe": "fp8"}, "recipe is 'fp8'; use one of float8, "),
        (nn.Linear(4, 4), {"exclude": len}, "exclude is <built-in function len>; give a name pattern"),
        (nn.ReLU(), {}, "there is no nn.Linear or dropless.MoE in it"),
        (nn.Conv1d(4, 4, 1), {}, "neither an nn.Linear nor the experts"),
        (nn.LazyLinear(4), {}, "no floating-point weights yet"),
        (container(a=nn.Linear(4, 4)), {"include": "b"}, r"nothing to convert .* a \(left out by the patterns\)"),
        ({"weight": torch.ones(4, 4)}, {}, "not a dict"),
    ],
)
def test_a_conversion_that_would_do_nothing_is_refused(module, options, message):
    with pytest.raises(dropless.DroplessError, match=message):
        dropless.convert(module, **options)


def test_keys_parameters_hooks_and_an_earlier_optimizer_survive():
    layer, calls = dropless.MoE(32, 16, 2, 2, shared_experts=1), []
    before, optimizer = copy.deepcopy(layer.state_dict()), torch.optim.SGD(layer.parameters(), 0.1)
    layer.shared_experts.down.register_forward_hook(lambda *_: calls.append(1))
    dropless.convert(layer, "float8")
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    layer(torch.randn(7, 32)).square().sum().backward()
    optimizer.step()
    assert calls == [1]
    assert not any(torch.equal(weight, before[name]) for name, weight in layer.named_parameters())


def test_a_converted_layer_can_be_copied_pickled_and_converted_again():
    layer, x = dropless.MoE(32, 16, 2, 2, shared_experts=1), torch.randn(7, 32)
    other = copy.deepcopy(layer)
    dropless.convert(layer, "float8")
    assert torch.equal(pickle.loads(pickle.dumps(copy.deepcopy(layer)))(x), layer(x))
    assert dropless.convert(layer, "mxfp8") == dropless.convert(other, "mxfp8")
    assert torch.equal(layer(x), other(x))


def test_a_subclass_keeps_its_class_and_a_parametrised_weight_is_used():
    layer, x = Tagged(32, 32), torch.randn(7, 32)
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanhshrink())
    expected = layer(x) - layer.bias
    assert dropless.convert(layer, "float8") == [""]
    assert isinstance(layer, Tagged)
    converted = layer(x)
    assert 0.01 < (converted - layer.bias - expected).norm() / expected.norm() < 0.12
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    restored = pickle.loads(pickle.dumps(layer))
    assert isinstance(restored, Tagged)
    assert torch.equal(restored(x), converted)


@pytest.mark.parametrize(
    ("duplicate", "parametrised"),
    [(copy.deepcopy, False), (copy.deepcopy, True), (lambda layer: pickle.loads(pickle.dumps(layer)), False)],
)
def test_a_copy_made_while_casts_are_held_follows_its_own_weights(duplicate, parametrised):
    layer, x = dropless.MoE(32, 16, 2, 2, shared_experts=1), torch.randn(7, 32)
    if parametrised:
        nn.utils.parametrize.register_parametrization(layer.shared_experts.down, "weight", nn.Tanh())
    dropless.convert(layer, "float8")
    with dropless.precision.weights_unchanged(layer):
        other = duplicate(layer)
    for weight in (*layer.parameters(), *other.parameters()):
        weight.data.mul_(2)
    assert torch.equal(other(x), layer(x))


def test_a_layer_on_the_meta_device_converts_and_gives_shapes():
    layer = dropless.MoE(32, 16, 2, 2, shared_experts=1, device="meta")
    dropless.convert(layer, "mxfp8")
    layer(torch.empty(3, 7, 32, device="meta")).sum().backward()
    assert layer.experts.down.grad.shape == (2, 32, 16)


def test_a_wrong_input_is_named():
    layer = nn.Linear(4, 4)
    dropless.convert(layer)
    with pytest.raises(dropless.DroplessError, match=r"float32 \[2, 5\] on cpu; this layer takes"):
        layer(torch.ones(2, 5))


def test_layers_split_by_torchs_tensor_parallelism_are_skipped_or_refused():
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    first, second = (nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2))
    dropless.convert(first)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
        for model in (first, second):
            parallelize_module(model, mesh, {"0": ColwiseParallel()})
        with pytest.raises(dropless.DroplessError, match="Call convert after parallelize_module"):
            first(torch.randn(3, 8))
        assert dropless.convert(second) == ["1"]
        assert second(torch.randn(3, 8)).shape == (3, 8)
    finally:
        torch.distributed.destroy_process_group()
