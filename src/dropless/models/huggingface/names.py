"""Which tensors of a Hugging Face checkpoint make up each entry of our state_dict."""

from typing import NamedTuple

from dropless.models.config import ModelConfig


class Piece(NamedTuple):
    """One stored tensor, and the part of our entry that it fills."""

    name: str
    ranges: tuple[range, ...]  # for each of our dimensions
    one_expert: bool = False  # it lacks our first dimension
    transposed: bool = False  # its last two dimensions are ours, swapped

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(span) for span in self.stored_order(self.ranges))

    def stored_order(self, ranges: tuple[range, ...]) -> tuple[range, ...]:
        ranges = ranges[1:] if self.one_expert else ranges
        return (*ranges[:-2], ranges[-1], ranges[-2]) if self.transposed else ranges


_OUTSIDE_BLOCKS = {"embedding": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
_IN_BLOCKS = {
    "attention_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
    "attention.out": "self_attn.o_proj",
    "attention.k_norm": "self_attn.k_norm",
    "attention.q_down": "self_attn.q_a_proj",
    "attention.kv_down": "self_attn.kv_a_proj_with_mqa",
    "attention.kv_norm": "self_attn.kv_a_layernorm",
    "attention.kv_up": "self_attn.kv_b_proj",
}


def spellings(config: ModelConfig, model_type: str, name: str, shape: tuple[int, ...]) -> list[list[Piece]]:
    """Each way in which checkpoints store our entry `name`. The first is the published one, which we write."""
    whole = tuple(range(size) for size in shape)
    module = name.removesuffix(".weight")
    if module in _OUTSIDE_BLOCKS:
        tied = ["lm_head"] if module == "embedding" and config.tie_embeddings else []
        return [[Piece(f"{stored}.weight", whole)] for stored in [_OUTSIDE_BLOCKS[module], *tied]]

    _, layer, module = module.split(".", 2)
    block = f"model.layers.{layer}"
    simple = _IN_BLOCKS | {
        "attention.q_norm": "self_attn.q_a_layernorm" if config.kv_lora_rank else "self_attn.q_norm",
        "attention.q_up": "self_attn.q_b_proj" if config.q_lora_rank else "self_attn.q_proj",
    }
    if module in simple:
        return [[Piece(f"{block}.{simple[module]}.weight", whole)]]
    if module == "attention.qkv":
        keys, values = config.n_heads * config.qk_dim, (config.n_heads + config.kv_heads) * config.qk_dim
        rows = {"q": range(keys), "k": range(keys, values), "v": range(values, shape[0])}
        return [[Piece(f"{block}.self_attn.{part}_proj.weight", (span, whole[1])) for part, span in rows.items()]]

    llama4 = model_type == "llama4_text"
    parents = {"llama4_text": ["feed_forward"], "mixtral": ["block_sparse_moe", "mlp"]}.get(model_type, ["mlp"])
    return [
        pieces
        for parent in parents
        for pieces in _feed_forward(f"{block}.{parent}", module, whole, llama4, numbered=model_type == "mixtral")
    ]


def _feed_forward(
    parent: str, module: str, whole: tuple[range, ...], llama4: bool, numbered: bool
) -> list[list[Piece]]:
    if module == "moe.router":
        return [[Piece(f"{parent}.{'router' if llama4 else 'gate'}.weight", whole)]]
    if module == "moe.router.selection_bias":
        return [[Piece(f"{parent}.gate.e_score_correction_bias", whole)]]

    owner, _, matrix = module.rpartition(".")
    gate, up, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
    rows, columns = whole[-2:]
    parts = {down: rows} if matrix == "down" else {gate: rows[: len(rows) // 2], up: rows[len(rows) // 2 :]}
    if owner != "moe.experts":
        if owner == "moe.shared_experts":
            parent += ".shared_expert" if llama4 else ".shared_experts"
        return [[Piece(f"{parent}.{part}.weight", (span, columns)) for part, span in parts.items()]]

    stacked = [Piece(f"{parent}.experts.{matrix}_proj", whole, transposed=llama4)]
    one_by_one = [
        Piece(f"{parent}.experts.{expert}.{part}.weight", (range(expert, expert + 1), span, columns), one_expert=True)
        for expert in whole[0]
        for part, span in parts.items()
    ]
    return [stacked, one_by_one] if llama4 else [one_by_one, stacked]
