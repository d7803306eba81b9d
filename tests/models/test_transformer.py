import copy
import dataclasses
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from dropless.messages import DroplessError
from dropless.models.build import build_model
from dropless.models.config import ModelConfig
from dropless.models.kv_cache import KVCache
from dropless.models.positions import attention_inputs
from dropless.models.sampling import sample
from dropless.models.unused import unused_settings
from dropless.ranks import Ranks

DENSE = ModelConfig(vocab_size=50, dim=32, n_layers=2, n_heads=4, n_kv_heads=2, hidden_dim=24, qk_norm="head")
MOE = dataclasses.replace(DENSE, num_experts=4, top_k=2, expert_dim=8, qk_norm="all", aux_loss=0.01)
CONFIGS = {
    "olmoe": MOE,
    "llama4": dataclasses.replace(
        MOE, qk_norm="unit", rope_pattern=(True, False), attention_chunk=3, temperature_scale=0.5, temperature_span=2
    ),
    "deepseek": dataclasses.replace(
        MOE, qk_norm="none", kv_lora_rank=8, q_lora_rank=8, qk_nope_head_dim=4, qk_rope_head_dim=4, v_head_dim=6
    ),
}
DOCUMENTS = torch.tensor([[0] * 4 + [1] + [2] * 7, [5] * 7 + [0] * 5])


def lively(config):
    model = build_model(config)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
    return model


@pytest.fixture(params=CONFIGS)
def model(request):
    return lively(CONFIGS[request.param])


@pytest.fixture
def tokens():
    return torch.randint(50, DOCUMENTS.shape)


@pytest.mark.parametrize("config", [DENSE, *CONFIGS.values(), dataclasses.replace(DENSE, rope_scaling="llama3")])
def test_settings_called_unused_change_no_logit(config, tokens):
    others = {"score": "sigmoid", "group_score": "max", "normalize": True, "weight_before_experts": True}
    others |= dict.fromkeys(["shared_expert_gate", "moe_bias", "dense_beside_experts"], True)
    others |= {"window_pattern": (True, False), "window_kv_heads": 1, "window_rope_theta": 9, "rope_truncate": False}
    changes = {name: others[name] if name in others else getattr(config, name) + 2 for name in unused_settings(config)}
    if config.kv_lora_rank:
        del changes["temperature_scale"]  # which is refused outright
    model, changed = lively(config), build_model(dataclasses.replace(config, **changes))
    changed.load_state_dict(model.state_dict())
    assert changes
    assert torch.equal(changed(tokens), model(tokens))


def test_packed_documents_get_the_logits_that_they_get_alone(model, tokens):
    packed = model(tokens, document_ids=DOCUMENTS)
    for row, documents in enumerate(DOCUMENTS):
        for document in documents.unique():
            part = documents == document
            torch.testing.assert_close(packed[row, part], model(tokens[row, part][None])[0], rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_a_cache_gives_the_logits_of_one_pass(model, tokens):
    cache = KVCache()
    steps = [model.next_logits(part, cache) for part in tokens.split([4, 1, 1, 5, 1], dim=1)]
    torch.testing.assert_close(torch.stack(steps, 1), model(tokens)[:, [3, 4, 5, 10, 11]], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("documents", [None, DOCUMENTS])
def test_some_queries_against_gathered_keys_give_their_rows_of_the_whole(model, tokens, documents):
    x, mine = torch.randn(2, 12, 32), torch.tensor([2, 3, 4, 9, 10])
    whole = attention_inputs(model.config, tokens, documents)
    for block in model.layers.values():
        expected, (_, *gathered) = block.attention(x, whole), block.attention.heads(x, whole)
        ranks = block.attention.ranks = Ranks()
        ranks.context, ranks.gather_context = 2, lambda _, gathered=gathered: torch.cat(gathered, -1)
        got = block.attention(x[:, mine], attention_inputs(model.config, tokens, documents, query_index=mine))
        torch.testing.assert_close(got, expected[:, mine], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_one_chunk_and_four_give_the_gradients_of_plain_cross_entropy(tied, tokens):
    model, labels = lively(dataclasses.replace(DENSE, tie_embeddings=tied)), tokens.roll(-1, 1)
    labels[0, :5] = -100
    plain = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten(), reduction="sum")
    expected = torch.autograd.grad(plain, list(model.parameters()))
    for chunks in (1, 4):
        loss = model(tokens, labels, loss_chunks=chunks)
        torch.testing.assert_close(loss, plain)
        torch.testing.assert_close(torch.autograd.grad(loss, list(model.parameters())), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_log_probs_and_their_gradients_are_those_of_the_logits_which_are_never_held(tied, tokens):
    model, labels = lively(dataclasses.replace(DENSE, tie_embeddings=tied)), tokens.roll(-1, 1)
    labels[0, :5] = -100
    plain = -torch.nn.functional.cross_entropy(model(tokens).transpose(1, 2), labels, reduction="none")
    weights = torch.randn_like(plain)
    expected = torch.autograd.grad(plain, list(model.parameters()), weights)
    with torch.profiler.profile(record_shapes=True) as profile:
        log_probs = model.log_probs(tokens, labels, loss_chunks=4)
        found = torch.autograd.grad(log_probs, list(model.parameters()), weights)
    torch.testing.assert_close((log_probs, found), (plain, expected), rtol=1e-4, atol=1e-4)
    shapes = [shape for event in profile.events() for shape in event.input_shapes if shape[-1:] == [50]]
    assert max(shape[0] for shape in shapes if len(shape) == 2 and shape[0] != 32) == tokens.numel() // 4


class DoubledLinear(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("change", ["hook", "adapter"])
def test_the_loss_follows_a_changed_output_projection(change, tokens):
    model, labels = lively(DENSE), tokens.where(DOCUMENTS > 0, -100)
    plain = copy.deepcopy(model)
    plain.output.weight.data *= 2
    if change == "hook":
        model.output.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    else:
        model.output.__class__ = DoubledLinear
    torch.testing.assert_close(model(tokens, labels), plain(tokens, labels))
    torch.testing.assert_close(model.log_probs(tokens, labels), plain.log_probs(tokens, labels))


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
def test_the_loss_works_with_the_output_projection_in_its_own_fsdp_group(tokens):
    model = lively(MOE)
    expected = torch.autograd.grad(model(tokens, tokens), list(model.parameters()))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.init_device_mesh("cpu", (1,))
        for module in (*model.layers.values(), model.output, model):
            fully_shard(module, mesh=mesh)
        model(tokens, tokens).backward()
    finally:
        dist.destroy_process_group()
    found = [parameter.grad.to_local() for parameter in model.parameters()]
    torch.testing.assert_close(found, list(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("labels", [DOCUMENTS > 0, DOCUMENTS.float(), DOCUMENTS.T])
def test_a_mask_or_another_shape_is_not_taken_for_labels(labels, tokens):
    with pytest.raises(DroplessError, match="integers of the tokens' shape"):
        build_model(DENSE)(tokens, labels)


def test_a_model_survives_pickling(model, tokens):
    assert pickle.loads(pickle.dumps(model))(tokens).equal(model(tokens))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_it_trains_under_autocast(model, tokens):
    exact = model(tokens, tokens)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(tokens, tokens)
    loss.backward()
    torch.testing.assert_close(loss, exact, rtol=0.03, atol=0)
    assert all(parameter.grad.dtype == torch.float32 and parameter.grad.any() for parameter in model.parameters())


def test_blocks_compile_whole_and_other_layers_and_documents_reuse_the_graph(model, tokens):
    torch.compiler.reset()
    graphs = []

    def count(graph, examples):
        graphs.append(graph)
        return graph

    def run(block, x, inputs):
        return checkpoint(block, x, inputs, use_reentrant=False)

    compiled, x = torch.compile(run, backend=count, fullgraph=True), torch.randn(2, 12, 32, requires_grad=True)
    for documents in (DOCUMENTS, DOCUMENTS * 0):
        inputs = attention_inputs(model.config, tokens, documents)
        for block in model.layers.values():
            torch.testing.assert_close(compiled(block, x, inputs), block(x, inputs))
    assert len(graphs) == len(model.config.rope_pattern)


@pytest.mark.gpu
@pytest.mark.parametrize("documents", [False, True])
@pytest.mark.parametrize("latent", [False, True])
def test_a_compiled_bf16_block_takes_the_fast_attention_and_reads_nothing_back(latent, documents):
    config = ModelConfig(vocab_size=8, dim=256, n_layers=1, n_heads=4, n_kv_heads=2, hidden_dim=256)
    config = dataclasses.replace(config, **{"kv_lora_rank": 64} if latent else {"qk_norm": "head"})
    exact = lively(config).layers["0"].cuda().attention
    for parameter in exact.parameters():
        parameter.data *= 0.3 if parameter.dim() == 2 else 1
    fast = build_model(config, device="cuda", dtype=torch.bfloat16).layers["0"].attention
    fast.load_state_dict(exact.state_dict())
    x, ids = torch.randn(2, 512, 256, device="cuda"), torch.arange(1024, device="cuda").view(2, 512) // 300

    def run(attention, x):
        x = x.clone().requires_grad_()
        out = attention(x, attention_inputs(config, ids, ids if documents else None))
        return out, *torch.autograd.grad(out, x, x.detach())

    compiled = torch.compile(fast, fullgraph=True, dynamic=False)
    run(compiled, x.bfloat16())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = run(compiled, x.bfloat16())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert any(("ranged_attention" if documents else "cudnn_attention") in event.name for event in profile.events())
    for got, expected in zip(results, run(exact, x), strict=True):
        assert (got - expected).norm() < 0.03 * expected.norm()


def test_greedy_sampling_takes_the_likeliest_tokens_until_a_stop(model):
    sequence = [3, 1, 4]
    for _ in range(6):
        sequence.append(int(model(torch.tensor([sequence]))[0, -1].argmax()))
    new = sequence[3:]
    assert list(sample(model, sequence[:3], max_tokens=6, temperature=0)) == new
    assert list(sample(model, sequence[:3], max_tokens=6, top_p=1e-6)) == new
    assert list(sample(model, sequence[:3], temperature=0, stop={new[3]})) == new[: new.index(new[3])]


def test_sampling_follows_the_probabilities_and_the_seed():
    model = lively(dataclasses.replace(DENSE, n_layers=1))
    probabilities = (model(torch.tensor([[7]]))[0, 0, :4] / 2).softmax(0)
    options = {"temperature": 2, "top_p": 1, "vocab_size": 4}
    drawn = torch.tensor([next(sample(model, [7], seed=seed, **options)) for seed in range(400)])
    torch.testing.assert_close(drawn.bincount(minlength=4) / 400, probabilities, rtol=0, atol=0.07)
    first, again, other = (list(sample(model, [7], max_tokens=12, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([50], {}, "token 50"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_p": 0}, "top-p"),
    ],
)
def test_sampling_refuses_what_it_cannot_do(prompt, options, message):
    with pytest.raises(DroplessError, match=message):
        next(sample(build_model(DENSE), prompt, **options))


@pytest.mark.parametrize("changes", [{}, {"qk_norm": "head"}, {"rope_pattern": (False,)}])
def test_attention_keeps_its_projection_or_a_copy_of_the_values_but_not_both(changes):
    model, projections, kept = build_model(dataclasses.replace(DENSE, **{"qk_norm": "none"} | changes)), [], []
    model.layers["0"].attention.qkv.register_forward_hook(lambda _, __, out: projections.append(out))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        model(torch.randint(50, (2, 12)))
    values = projections[0][..., -16:].unflatten(-1, (2, 8)).transpose(1, 2)
    (saved,) = (tensor.untyped_storage() for tensor in kept if tensor.equal(values))
    has_projection = projections[0].data_ptr() in {tensor.untyped_storage().data_ptr() for tensor in kept}
    assert (has_projection, saved.nbytes()) == ((True, projections[0].nbytes) if changes else (False, values.nbytes))
