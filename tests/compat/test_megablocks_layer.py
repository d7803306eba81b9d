"""dMoE against the equations of the MegaBlocks paper, written out densely."""

import types
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from dropless.compat import megablocks, stk
from dropless.compat.megablocks import Arguments, act_fn, dMoE, resolve_dtensor
from dropless.messages import DroplessError
from tests.sparse.cases import TARGETS, assert_near, on

WIDE_NORMAL = partial(torch.nn.init.normal_, std=0.3)


@pytest.fixture(autouse=True)
def no_saved_losses():
    megablocks.clear_load_balancing_loss()
    megablocks.clear_router_zloss()


def build(**changes):
    sizes = {"hidden_size": 8, "ffn_hidden_size": 128, "moe_num_experts": 4, "moe_top_k": 2}
    plain = {"fp16": False, "device": "cpu", "bias": False, "mlp_type": "glu", "activation_fn": F.silu}
    initial = {"init_method": WIDE_NORMAL, "output_layer_init_method": WIDE_NORMAL}
    return dMoE(Arguments(**(sizes | plain | initial | changes)))


def every_expert(args, weights, x):
    """[T, E, hidden_size] from a state dict."""
    w1, w2 = (weights[f"experts.mlp.{name}"].unflatten(0, (args.moe_num_experts, -1)) for name in ("w1", "w2"))
    hidden = args.activation_fn(torch.einsum("td,end->ten", x, w1))
    if args.mlp_type == "glu":
        hidden = hidden * torch.einsum("td,end->ten", x, weights["experts.mlp.v1"].view_as(w1))
    return torch.einsum("ten,end->ted", hidden, w2)


def dense_layer(args, weights, x, ids):
    chosen = (x @ weights["router.layer.weight"].T).softmax(-1).gather(1, ids)
    if p := args.moe_normalize_expert_weights:
        chosen = chosen / chosen.pow(p).sum(1, keepdim=True).pow(1 / p)
    y = (every_expert(args, weights, x)[torch.arange(len(x))[:, None], ids] * chosen[..., None]).sum(1)
    y = y + weights.get("experts.bias", 0)
    if not args.shared_expert:
        return y

    def linear(name, x):
        return F.linear(x, weights[f"shared_expert.{name}.weight"], weights.get(f"shared_expert.{name}.bias"))

    up = linear("up_proj", x)
    glu = args.mlp_type == "glu"
    shared = linear("down_proj", args.activation_fn(linear("gate_proj", x)) * up if glu else args.activation_fn(up))
    return (shared + args.moe_top_k * y) / (args.moe_top_k + 1) if args.shared_expert_weighted_sum else shared + y


def check_layer(layer, tokens=21, roundings=1):
    like = layer.router.layer.weight
    x, upstream = torch.randn(2, tokens, 3, layer.args.hidden_size).to(like)
    x.requires_grad_()
    y = layer(x)
    y = y[0] + y[1] if isinstance(y, tuple) else y
    y.backward(upstream)

    scores, _, ids = layer.router(x)
    assert torch.equal(scores.gather(1, ids), scores.topk(layer.args.moe_top_k).values)
    weights = {name: weight.double().requires_grad_() for name, weight in layer.state_dict().items()}
    wide_x = x.detach().double().requires_grad_()
    expected = dense_layer(layer.args, weights, wide_x.flatten(0, 1), ids).view_as(x)
    expected.backward(upstream.double())
    assert_near(y, expected, like.dtype, roundings)
    assert_near(x.grad, wide_x.grad, like.dtype, roundings)
    for name, weight in layer.named_parameters():
        assert_near(weight.grad, weights[name].grad, like.dtype, roundings)


@pytest.mark.parametrize("mlp_impl", ["grouped", "sparse"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"mlp_type": "mlp", "activation_fn": Arguments().activation_fn, "bias": True},
        {"activation_fn": F.gelu, "moe_top_k": 1, "memory_optimized_mlp": True},
        {"activation_fn": torch.nn.ReLU(), "moe_normalize_expert_weights": 1, "ffn_hidden_size": 256},
        {"activation_fn": torch.tanh, "moe_normalize_expert_weights": 2, "ffn_hidden_size": 40},
        {"shared_expert": True, "shared_expert_hidden_size": 24, "bias": True, "return_bias": False},
        {"shared_expert": True, "shared_expert_weighted_sum": True, "mlp_type": "mlp", "bias": True},
    ],
)
def test_output_and_gradients_equal_the_dense_equations(mlp_impl, changes):
    layer = build(mlp_impl=mlp_impl, **changes)
    if layer.args.bias:
        WIDE_NORMAL(layer.experts.bias)
    check_layer(layer)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mlp_impl", "mlp_type", "activation"),
    [("grouped", "glu", F.silu), ("grouped", "mlp", Arguments().activation_fn), ("sparse", "glu", F.silu)],
)
def test_gpu_output_and_gradients_equal_the_dense_equations(mlp_impl, mlp_type, activation):
    sizes = {"hidden_size": 256, "ffn_hidden_size": 256, "init_method": partial(torch.nn.init.normal_, std=0.05)}
    layer = build(mlp_impl=mlp_impl, mlp_type=mlp_type, activation_fn=activation, bf16=True, device="cuda", **sizes)
    check_layer(layer, tokens=200, roundings=4)


@pytest.mark.parametrize("mlp_impl", ["grouped", "sparse"])
@pytest.mark.parametrize("tokens", [0, 1])
def test_experts_with_no_tokens_get_zero_gradients(mlp_impl, tokens):
    check_layer(build(mlp_impl=mlp_impl, moe_num_experts=16), tokens)


def test_parameters_have_megablocks_names_shapes_and_type():
    layer = dMoE(Arguments(8, 128, moe_num_experts=3, mlp_type="glu", shared_expert=True, device="meta"))
    assert {name: tuple(weight.shape) for name, weight in layer.state_dict().items()} == {
        "router.layer.weight": (3, 8),
        "experts.bias": (8,),
        **{f"experts.mlp.{name}": (384, 8) for name in ("w1", "v1", "w2")},
        **{f"shared_expert.{name}_proj.weight": (128, 8) for name in ("up", "gate")},
        **{f"shared_expert.{name}_proj.bias": (128,) for name in ("up", "gate")},
        "shared_expert.down_proj.weight": (8, 128),
        "shared_expert.down_proj.bias": (8,),
    }
    assert {weight.dtype for weight in layer.parameters()} == {torch.float16}


def test_the_bias_is_returned_apart_by_default():
    layer = build(bias=True)
    y, bias = layer(torch.randn(5, 2, 8))
    assert y.shape == (5, 2, 8)
    assert bias is layer.experts.bias


def test_losses_are_the_switch_loss_and_the_z_loss():
    layers = [build(num_layers=2, moe_loss_weight=0.5, moe_zloss_weight=0.01) for _ in range(2)]
    args, x = layers[0].args, torch.randn(10, 8)
    balance, z = [], []
    for layer in layers:
        layer(x)
        logits = x @ layer.router.layer.weight.T
        share = torch.bincount(logits.topk(2).indices.flatten(), minlength=4) / 20
        balance.append(4 * share @ logits.softmax(1).mean(0))
        z.append(logits.exp().sum(1).log().square().mean())
    results = megablocks.batched_load_balancing_loss(args), megablocks.batched_router_zloss(args)
    expected = 0.5 * sum(balance) / 2, 0.01 * torch.stack(z)
    torch.testing.assert_close(results, expected)
    gradients = (torch.autograd.grad(a + b.sum(), layers[1].router.layer.weight) for a, b in (results, expected))
    torch.testing.assert_close(*gradients)

    layers[0].eval()(x)
    assert len(megablocks.get_load_balancing_loss()) == 2
    layers[1](x)
    with pytest.raises(DroplessError, match="clear_load_balancing_loss"):
        megablocks.batched_load_balancing_loss(args)


def test_the_balancing_loss_stays_finite_in_fp16_with_many_tokens():
    megablocks.save_load_balancing_loss((torch.tensor([70_000, 70_000]), torch.full((140_000, 2), 0.5).half()))
    assert megablocks.batched_load_balancing_loss(Arguments(moe_num_experts=2, moe_loss_weight=1)) == 1


def test_jitter_scales_the_routers_input_only_in_training():
    layer, seen = build(moe_jitter_eps=0.1), []
    layer.router.layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    layer(torch.ones(500, 8))
    layer.eval()(torch.ones(500, 8))
    assert 0.9 <= seen[0].min() < 0.91
    assert 1.09 < seen[0].max() <= 1.1
    assert (seen[1] == 1).all()


@pytest.mark.parametrize("mlp_impl", ["grouped", "sparse"])
def test_autocast_sets_the_compute_type(mlp_impl):
    layer = build(mlp_impl=mlp_impl)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(torch.randn(4, 8))
    y.sum().backward()
    assert (y.dtype, layer.experts.mlp.w1.grad.dtype) == (torch.bfloat16, torch.float32)


def test_an_activation_that_is_not_fused_is_announced(caplog):
    build(activation_fn=torch.tanh)
    assert "activation_fn is tanh" in caplog.text


@pytest.mark.parametrize(
    "changes", [{"mlp_type": "swiglu"}, {"mlp_impl": "dense"}, {"moe_top_k": 5}, {"moe_expert_model_parallelism": True}]
)
def test_bad_arguments_are_refused_by_name(changes):
    with pytest.raises(DroplessError, match=next(iter(changes))):
        build(**changes)


def recording_glu(self, x, topo):
    """A user's own replacement for the sparse forward pass, which keeps its operands."""
    w1, v1, w2 = (resolve_dtensor(self.scale_grad(weight)) for weight in (self.w1, self.v1, self.w2))
    self.seen = x, w1
    gate, up = stk.ops.sdd(x, w1.t(), topo), stk.ops.sdd(x, v1.t(), topo)
    return stk.ops.dsd(stk.ops.mul(act_fn(gate, self.args.activation_fn), up), w2)


@pytest.mark.parametrize("target", TARGETS)
def test_cloning_an_input_does_not_change_the_output(target):
    def indices(*values, dtype=torch.int16):
        return torch.tensor(values, device=target.device, dtype=dtype)

    options = {"bf16": target.dtype == torch.bfloat16, "device": target.device, "uniform_expert_assignment": True}
    layer = build(mlp_impl="sparse", moe_num_experts=2, moe_top_k=1, **options)
    tokens = torch.randn(2, 1, 8).to(target.device, target.dtype)
    offsets = indices(0, 1, 2, dtype=torch.int32)
    data = torch.empty(2, 128, 128, device="meta", dtype=target.dtype)
    topo = stk.Matrix((256, 256), data, indices(0, 1), indices(0, 1), offsets, indices(0, 1), offsets, offsets[:2])
    with on(target):
        built_in = layer(tokens)
        layer.experts.mlp.forward = types.MethodType(recording_glu, layer.experts.mlp)
        assert torch.equal(layer(tokens), built_in)
        x, w1 = layer.experts.mlp.seen
        product = stk.ops.sdd(x, w1.t(), topo).data
        assert torch.equal(product, stk.ops.sdd(x.clone(), w1.t(), topo).data)
        assert_near(product, x.double().view(2, 128, 8) @ w1.double().view(2, 128, 8).mT, target.dtype)

        layer(tokens[:1])  # Only one expert has rows now.
        with pytest.raises(DroplessError, match="topology is 256 x 256"):
            stk.ops.sdd(layer.experts.mlp.seen[0], w1.t(), topo)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("width", [8, 40, 72])
def test_a_tokens_output_does_not_depend_on_its_batch(target, width):
    options = {"bf16": target.dtype == torch.bfloat16, "device": target.device}
    layer = build(mlp_impl="sparse", hidden_size=width, moe_num_experts=2, moe_top_k=1, **options)
    x = torch.randn(6, width).to(target.device, target.dtype)
    with on(target), torch.no_grad():
        scores, weights, ids = layer.router(x)
        alone = layer.experts(x[:1], scores[:1], weights[:1], ids[:1])
        x[1:] = torch.nan
        assert torch.equal(layer.experts(x, scores, weights, ids)[:1], alone)


def test_act_fn_can_return_its_own_backward():
    matrix = stk.random.randn((4, 4), 0.5, 2).to(torch.float32)
    with torch.no_grad():
        result, backward = act_fn(matrix, torch.sin, return_grad_fn=True)
    backward(torch.ones_like(result.data))
    torch.testing.assert_close(matrix.grad.data, matrix.data.cos())


def test_an_activation_that_changes_under_the_fused_kernels_is_refused():
    layer = build(mlp_impl="grouped")
    layer.args.activation_fn = F.relu
    with pytest.raises(DroplessError, match="activation_fn has changed since this dMoE was built with silu"):
        layer(torch.randn(3, 8))
