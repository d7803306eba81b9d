"""The bytes that one block keeps for its backward pass, and needs during it, tensor by tensor.

A compiled block keeps what torch's partitioner chooses: the operands of products, and the inputs of what it fuses.
"""

import functools
from typing import NamedTuple

from dropless.kernels.linear_attention import CHUNK, WIDEST_KEY
from dropless.models.config import Layer
from dropless.models.mixers.attention import copies_values
from dropless.parallel.dispatch.rounds import KEPT_LOAD, SCRATCH_BYTES
from dropless.train.plan.setup import RECURRENT_MIXERS, Slice


class Part(NamedTuple):
    """The mixer, or the feed-forward."""

    saved: float  # with no recomputation
    costly: float  # what is saved when only cheap operators are recomputed
    scratch: float  # the most that its forward or backward pass holds beyond `saved`


class Activations(NamedTuple):
    kept: float  # from the forward pass until the backward pass reaches the block
    in_feed_forward: float  # all that the block holds at the worst moment of each half, without weight gradients
    in_attention: float


@functools.lru_cache(2**14)
def block_activations(on: Slice, layer: Layer, recomputed: str, load: float) -> Activations:
    """`load` is how many times their even share of the tokens this rank's experts receive."""
    stream = on.own_tokens * on.model.dim * on.itemsize
    attention = _mixer(on, layer)
    parts = [_moe(on, load)] if layer.moe else []
    parts += [_dense(on, on.tokens, on.model.hidden_dim / on.tensor, gathered=True)] * layer.dense
    kept, costly, scratch = zip(Part(0, 0, 0), *parts, strict=True)
    # Its norm's input is the block's own, if no mixer comes before it.
    feed_forward = Part(sum(kept) - stream * (layer.mixer == "none"), sum(costly), max(scratch))
    arrived = 12 * on.expert * on.pairs if on.peer else on.rows * load * (on.model.top_k * 4 + 16)
    routing = layer.moe * (on.own_tokens * on.model.top_k * 4 + arrived)
    saved = {"nothing": attention.saved + feed_forward.saved, "cheap": attention.costly + feed_forward.costly, "all": 0}
    held = 2 * stream + routing + attention.saved  # the block's input, and the gradient of its output
    return Activations(
        stream + routing + saved[recomputed],
        held + feed_forward.saved + feed_forward.scratch,
        held + stream + attention.scratch,
    )


def mailbox_bytes(on: Slice) -> float:
    """Where peers write their tokens, those tokens' gradients and their results. All layers share it."""
    slots = on.own_tokens * on.expert * on.expert_tensor
    return on.peer * on.routed_dim * ((2 * slots + on.pairs) * on.itemsize + slots * bool(on.recipe))


def _mixer(on: Slice, layer: Layer) -> Part:
    if (mixer := layer.mixer) == "none":
        return Part(0, 0, 0)
    if mixer in RECURRENT_MIXERS:
        return _recurrent(on, delta=mixer != "mamba")
    if mixer == "conv":  # Three projections, the convolution's input and its result, and the gated one.
        size, width = on.tokens * on.itemsize, on.model.dim / on.tensor
        saved = size * (on.model.dim + (5 if on.compiled else 6) * width)
        return Part(saved, size * width, 4 * size * width)
    return _attention(on, layer)


def _recurrent(on: Slice, delta: bool) -> Part:
    (heads, keys, values), size, wide = on.recurrent_widths, on.tokens * on.itemsize, 4 * on.tokens
    channels = 2 * keys + values
    # The norm's result; the projections; q, k and v, also before their activation; the output, and the gated one.
    saved = size * (on.model.dim + 3 * channels + 3 * values)
    if not on.compiled:  # The steps of the norms and gates.
        saved += size * (channels + 2 * values) + wide * 2 * (keys if delta else values)
    # The states and updates with their gradients, the products within chunks, and the gradients of all that is saved.
    states = values * max(on.model.linear_key_dim, WIDEST_KEY) / CHUNK
    scratch = size * (2 * states + 4 * values + (1 + 2 * delta) * heads * CHUNK + channels)
    if on.itemsize == 4 or on.model.linear_key_dim > WIDEST_KEY:  # In plain torch, every head has fp32 keys.
        scratch = wide * (3 * states + 6 * values + heads * (9 * on.model.linear_key_dim + 8 * CHUNK))
    stream = on.own_tokens * on.model.dim * on.itemsize
    return Part(saved, size * values + stream, max(scratch, 3 * wide * channels * (not on.compiled)))


def _attention(on: Slice, layer: Layer) -> Part:
    model, (heads, key_heads) = on.model, on.heads
    queries, out = heads * model.qk_dim, heads * model.v_dim
    keys, values = key_heads * model.qk_dim, key_heads * model.v_dim
    # Widths, for each token. The products of `narrow` are no wider than their inputs.
    narrow = model.q_lora_rank + model.kv_lora_rank + model.rope_dim if model.kv_lora_rank else 0
    width = model.dim + queries + out + on.context * keys + heads * 4 / on.itemsize
    if model.kv_lora_rank:
        width += 2 * narrow - model.rope_dim
        projected = heads * (model.qk_nope_head_dim + model.v_dim)
    else:
        projected = queries + keys + values
        if model.attention_gate != "none":  # The gate, and the gated result.
            projected, width = projected + out, width + out * (1 if on.compiled else 2)
        narrow = projected * (projected <= model.dim)
        if model.qk_norm == "all" and not on.compiled:
            width += (queries + keys) * 8 / on.itemsize
    # Values are a view of their projection, which stays for their sake unless they are copied, or for a norm's.
    copied = on.context > 1 or copies_values(model, layer)
    width += on.context * values if copied else 0
    width += projected if not copied or model.qk_norm != "none" else 0
    size = on.tokens * on.itemsize
    saved, stream = size * width, on.own_tokens * model.dim * on.itemsize
    if on.recipe:  # Each projection keeps an 8-bit copy of its input, instead of the input.
        saved += on.tokens * (out + model.dim * (1 + bool(model.kv_lora_rank) - on.itemsize))

    gradients = size * (out + queries + on.context * (keys + values))
    if on.plainly_causal:  # cuDNN sums the queries' gradient in fp32, and those of shared keys head by head.
        gradients += on.tokens * queries * 4 + size * (queries + out) * (key_heads < heads)
    if on.itemsize == 4 and key_heads < heads:  # No fused kernel takes shared keys in fp32.
        scores = 4 * on.tokens * on.seq_len * heads
        saved, gradients = saved + scores + size * on.context * (queries + out), gradients + 2 * scores
    # Run eagerly, the rotation works on fp32 copies.
    rotating = 0 if on.compiled else 10 * on.tokens * heads * model.rope_dim
    costly = size * (out + narrow) + stream * (on.tensor > 1 or out >= model.dim)
    return Part(saved, costly, max(gradients, rotating, 2 * size * model.dim))


def _dense(on: Slice, tokens: float, hidden: float, gathered: bool) -> Part:
    """With the norm before it, and that norm's input."""
    size, dim = tokens * on.itemsize, on.model.dim
    copies = 2 if on.model.activation == "relu2" else 3 if on.compiled else 4
    saved = on.own_tokens * dim * on.itemsize + size * (dim + copies * hidden)
    scratch = size * ((2 if on.compiled else 3) * hidden + dim * (gathered and on.tensor > 1))
    # Inputs are kept in 8 bits, and gradients are cast in two layouts. A router keeps its own.
    if on.recipe and hidden:
        saved += tokens * (dim + hidden) - size * (hidden + dim * gathered)
        scratch += 4 * tokens * hidden
    return Part(saved, size * 2 * hidden * (2 * hidden <= dim), scratch)


def _moe(on: Slice, load: float) -> Part:
    model = on.model
    load = load if on.rows else 1
    shared = _dense(on, on.own_tokens, model.shared_dim, gathered=False)
    row = on.routed_dim * on.itemsize
    logits = 4 * on.own_tokens * model.num_experts * bool(model.aux_loss or model.z_loss)
    logits += 2 * on.own_tokens * model.expert_latent_dim * on.itemsize  # and the narrow tokens, before and after
    hidden = model.expert_dim / on.expert_tensor * on.itemsize
    matrices = 1 if model.activation == "relu2" else 2  # in H
    if on.peer:  # Rounds of fixed sizes, whatever the load. Only the first one's H is kept.
        first, row_bytes = min(KEPT_LOAD, on.expert) * on.pairs, 5 * hidden + row
        later = min((on.expert * on.pairs - first) * row_bytes, max(SCRATCH_BYTES, first * row_bytes))
        scratch = first * row + max(3 * first * hidden, later)
        return Part(shared.saved + logits + matrices * first * hidden, shared.costly, max(scratch, shared.scratch))
    pairs, sent, received = on.pairs * load, on.rows * row, on.rows * load * row
    activation = pairs * hidden
    saved = shared.saved + logits + received + matrices * activation + 16 * pairs
    # Backward: the gradient of H and the activation again; then H goes, and each pair's input gradient comes.
    tokens = received or on.own_tokens * row
    backward = max(received + (matrices + 1) * activation, pairs * row + tokens + received * (not on.compiled))
    if received:  # One operator holds all of these, so that the weight gradients can come last.
        backward = 2 * received + (matrices + 1) * activation + pairs * row
    backward += 2 * activation / on.itemsize * bool(on.recipe)  # the gradient of H in 8 bits too
    forward = pairs * row + max(activation, tokens)
    return Part(saved, shared.costly + received, max(forward, backward, sent + received, shared.scratch))
