"""Named sizes of each family. Those that torchtitan 0.2.2 has carry its names and figures."""

from dataclasses import replace

from dropless.messages import DroplessError
from dropless.models.config import ModelConfig

_LLAMA3 = ModelConfig(
    vocab_size=128256, dim=4096, n_layers=32, n_heads=32, n_kv_heads=8, hidden_dim=14336, max_seq_len=131072,
    rope_theta=500000, rope_scaling="llama3", rope_factor=8,
)  # fmt: skip
_LLAMA3_DEBUG = replace(_LLAMA3, vocab_size=2048, dim=256, n_layers=6, n_heads=16, n_kv_heads=0, hidden_dim=768)

_MAVERICK = ModelConfig(
    vocab_size=202048, dim=5120, n_layers=48, n_heads=40, n_kv_heads=8, hidden_dim=16384, max_seq_len=1048576,
    rope_theta=500000, rope_interleaved=True,
    num_experts=128, expert_dim=8192, shared_experts=1, moe_pattern=(False, True), score="sigmoid",
    weight_before_experts=True, bias_rate=1e-3,
)  # fmt: skip
_SCOUT = replace(
    _MAVERICK, num_experts=16, moe_pattern=(True,), max_seq_len=10485760,
    rope_scaling="llama3", rope_factor=16, rope_high_freq_factor=1,
)  # fmt: skip
_LLAMA4_DEBUG = replace(
    _SCOUT, vocab_size=2048, dim=256, n_layers=6, n_heads=16, n_kv_heads=0, hidden_dim=768, max_seq_len=1048576,
    num_experts=8, expert_dim=512, moe_pattern=(False, True),
)  # fmt: skip

_DEEPSEEK = ModelConfig(
    vocab_size=102400, dim=2048, n_layers=27, n_heads=16, hidden_dim=10944, attention_mask="document",
    kv_lora_rank=512, rope_interleaved=True,
    rope_factor=40, rope_original_length=4096, rope_mscale=1, rope_mscale_all_dim=1,
    num_experts=64, top_k=6, expert_dim=1408, shared_experts=2, n_dense_layers=1, bias_rate=1e-3,
)  # fmt: skip
_DEEPSEEK_16B = replace(_DEEPSEEK, rope_mscale=0.7, rope_mscale_all_dim=0.7)
_DEEPSEEK_DEBUG = replace(
    _DEEPSEEK_16B, vocab_size=2048, dim=256, n_layers=6, hidden_dim=1024, attention_mask="causal",
    num_experts=8, top_k=3, expert_dim=256,
)  # fmt: skip

_QWEN3 = ModelConfig(
    vocab_size=151936, dim=1024, n_layers=28, n_heads=16, n_kv_heads=8, head_dim=128, hidden_dim=3072,
    norm_eps=1e-6, qk_norm="head", rope_theta=1e6,
)  # fmt: skip
_QWEN3_MOE = replace(
    _QWEN3, dim=2048, n_layers=48, n_heads=32, n_kv_heads=4, hidden_dim=6144,
    num_experts=128, top_k=8, expert_dim=768, normalize=True, aux_loss=1e-3,
)  # fmt: skip


def _packed(config: ModelConfig) -> ModelConfig:
    return replace(config, attention_mask="document")


def _irope(config: ModelConfig, chunk: int = 8192) -> ModelConfig:
    return replace(_packed(config), rope_pattern=(False, True, True, True), attention_chunk=chunk)


FLAVORS: dict[str, dict[str, ModelConfig]] = {
    "llama3": {
        "debugmodel": _LLAMA3_DEBUG,
        "debugmodel_flex_attn": _packed(_LLAMA3_DEBUG),
        "debugmodel_varlen_attn": _packed(_LLAMA3_DEBUG),
        "8B": _LLAMA3,
        "8B_flex": _packed(_LLAMA3),
        "8B_varlen": _packed(_LLAMA3),
        "70B": replace(_LLAMA3, dim=8192, n_layers=80, n_heads=64, hidden_dim=28672),
        "405B": replace(_LLAMA3, dim=16384, n_layers=126, n_heads=128, hidden_dim=53248),
    },
    "llama4": {
        "debugmodel": _LLAMA4_DEBUG,
        "debugmodel_irope": _irope(_LLAMA4_DEBUG, chunk=256),
        "17bx16e": _SCOUT,
        "17bx16e_irope": _irope(_SCOUT),
        "17bx128e": _MAVERICK,
        "17bx128e_irope": _irope(_MAVERICK),
    },
    "deepseek_v3": {
        "debugmodel": _DEEPSEEK_DEBUG,
        "debugmodel_flex_attn": _packed(_DEEPSEEK_DEBUG),
        "16B": _DEEPSEEK_16B,
        "236B": replace(
            _DEEPSEEK, dim=5120, n_layers=60, n_heads=128, hidden_dim=12288, q_lora_rank=1536,
            num_experts=160, expert_dim=1536, groups=8, top_groups=3, group_score="max", route_scale=16,
        ),
        "671B": replace(
            _DEEPSEEK, vocab_size=129280, dim=7168, n_layers=61, n_heads=128, hidden_dim=18432, q_lora_rank=1536,
            num_experts=256, top_k=8, expert_dim=2048, shared_experts=1, n_dense_layers=3,
            groups=8, top_groups=4, score="sigmoid", normalize=True, route_scale=2.5,
        ),
    },
    "qwen3": {
        "debugmodel": replace(_QWEN3, vocab_size=2048, dim=256, n_layers=8, tie_embeddings=True),
        "0.6B": replace(_QWEN3, tie_embeddings=True),
        "1.7B": replace(_QWEN3, dim=2048, hidden_dim=6144, tie_embeddings=True),
        "4B": replace(_QWEN3, dim=2560, n_layers=36, n_heads=32, hidden_dim=9728, tie_embeddings=True),
        "8B": replace(_QWEN3, dim=4096, n_layers=36, n_heads=32, hidden_dim=12288),
        "14B": replace(_QWEN3, dim=5120, n_layers=40, n_heads=40, hidden_dim=17408),
        "32B": replace(_QWEN3, dim=5120, n_layers=64, n_heads=64, hidden_dim=25600),
        "debugmodel_moe": replace(
            _QWEN3_MOE, vocab_size=2048, dim=256, n_layers=8, n_heads=16, n_kv_heads=8, hidden_dim=3072, num_experts=64
        ),
        "demo": replace(
            _QWEN3_MOE, vocab_size=320, dim=128, n_layers=3, n_heads=4, n_kv_heads=0, head_dim=0, hidden_dim=512,
            rope_theta=10000, num_experts=8, top_k=2, expert_dim=128, aux_loss=0.01,
        ),
        "moe_1b": replace(
            _QWEN3_MOE, vocab_size=49152, dim=1024, n_layers=24, n_heads=16, n_kv_heads=8, head_dim=64,
            num_experts=32, expert_dim=512,
        ),
        "30B-A3B": replace(_QWEN3_MOE, max_seq_len=262144),
        "235B-A22B": replace(
            _QWEN3_MOE, dim=4096, n_layers=94, n_heads=64, hidden_dim=12288, expert_dim=1536, rope_theta=5e6
        ),
    },
    "mixtral": {
        "8x7b": ModelConfig(
            vocab_size=32000, dim=4096, n_layers=32, n_heads=32, n_kv_heads=8, rope_theta=1e6, max_seq_len=32768,
            num_experts=8, top_k=2, expert_dim=14336, normalize=True, aux_loss=0.01,
        ),
    },
    "olmoe": {
        "1b_7b": ModelConfig(
            vocab_size=50304, dim=2048, n_layers=16, n_heads=16, qk_norm="all",
            num_experts=64, top_k=8, expert_dim=1024, aux_loss=0.01,
        ),
    },
}  # fmt: skip


def get_flavor(name: str, flavor: str, seq_len: int = 0) -> ModelConfig:
    """The config that `model.name` and `model.flavor` stand for, when trained on sequences of `seq_len`."""
    if name not in FLAVORS:
        raise DroplessError(f"model.name is {name!r}; it must be one of {', '.join(FLAVORS)}")
    if flavor not in FLAVORS[name]:
        raise DroplessError(f"model.flavor is {flavor!r}; {name} has {', '.join(FLAVORS[name])}")
    config = FLAVORS[name][flavor]
    if name == "deepseek_v3" and seq_len > config.rope_original_length:
        # DeepSeek pre-trains on plain RoPE, and turns YaRN on only to extend the context.
        config = replace(config, rope_scaling="yarn")
    return replace(config, max_seq_len=max(config.max_seq_len, seq_len))
