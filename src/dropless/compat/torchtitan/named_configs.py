"""`--module M --config C`: one of our presets, plus the data, tokenizer and layout that torchtitan's config sets."""

from pathlib import Path
from typing import Any

from dropless.messages import DroplessError

_TEST_TOKENIZER = "./tests/assets/tokenizer"


def _config(preset: str, assets: str | None, recompute: str, more: dict[str, Any] | None = None) -> dict[str, Any]:
    """A config without assets of its own is a debug one, which reads the test data with the test tokenizer."""
    return {
        "preset": preset,
        "model.hf_assets_path": f"./assets/hf/{assets}" if assets else _TEST_TOKENIZER,
        "training.dataset": "c4" if assets else "c4_test",
        "activation_checkpoint.mode": "full" if recompute == "full" else "selective",
        "activation_checkpoint.selective_ac_option": "2" if recompute == "full" else recompute,
        **(more or {}),
    }


_TENSOR = {"parallelism.tensor_parallel_degree": 8}
_EXPERT_TENSOR = _TENSOR | {"parallelism.expert_tensor_parallel_degree": 8}
_PIPELINE = {"parallelism.pipeline_parallel_degree": 4}
_INTERLEAVED = {"parallelism.pipeline_parallel_schedule": "Interleaved1F1B"}
_C4_VALIDATION = {"validation.dataset": "c4_validation", "validation.freq": 500, "validation.steps": 1200}
_COMPILED = {"compile.enable": True}
_FLOAT8 = {"model.converters": ["float8"], "quantize.linear.float8.filter_fqns": ["output"]}
_FLOAT8_EXPERTS = _FLOAT8 | {"quantize.grouped_mm.float8.fqns": ["experts"]}
_DOCUMENTS = {"model.attention_mask": "document"}

_CONFIGS = {
    "llama3_debugmodel": _config("llama3_debugmodel", None, "2"),
    "llama3_debugmodel_flex_attn": _config("llama3_debugmodel", None, "2", _DOCUMENTS),
    "llama3_debugmodel_varlen_attn": _config("llama3_debugmodel", None, "2", _DOCUMENTS),
    "llama3_debugmodel_float8": _config("llama3_debugmodel", None, "2", _FLOAT8),
    "llama3_8b": _config("llama3_8b", "Llama-3.1-8B", "op", _C4_VALIDATION),
    "llama3_70b": _config("llama3_70b", "Llama-3.1-70B", "full", _TENSOR | _C4_VALIDATION),
    "llama3_405b": _config("llama3_405b", "Llama-3.1-405B", "full", _TENSOR | _C4_VALIDATION | _COMPILED | _FLOAT8),
    "llama4_debugmodel": _config("llama4_debugmodel", None, "op"),
    "llama4_17bx16e": _config("llama4_17bx16e", "Llama-4-Scout-17B-16E", "full", _EXPERT_TENSOR),
    "llama4_17bx128e": _config("llama4_17bx128e", "Llama-4-Maverick-17B-128E", "full", _EXPERT_TENSOR | _PIPELINE),
    "deepseek_v3_debugmodel": _config("deepseek_v3_debugmodel", None, "op"),
    "deepseek_v3_debugmodel_flex_attn": _config("deepseek_v3_debugmodel", None, "op", _DOCUMENTS),
    "deepseek_v3_16b": _config(
        "deepseek_v3_16b",
        "deepseek-moe-16b-base",
        "op",
        {"parallelism.expert_parallel_degree": 8} | _INTERLEAVED | _COMPILED,
    ),
    "deepseek_v3_671b": _config(
        "deepseek_v3_671b", "DeepSeek-V3.1-Base", "op", _INTERLEAVED | _COMPILED | _FLOAT8_EXPERTS
    ),
    "qwen3_moe_debug": _config("qwen3_moe_debug", None, "op"),
    "qwen3_0_6b": _config("qwen3_0.6b", "Qwen3-0.6B", "op"),
    "qwen3_1_7b": _config("qwen3_1.7b", "Qwen3-1.7B", "op"),
    "qwen3_32b": _config("qwen3_32b", "Qwen3-32B", "full"),
}


def with_named_config(given: dict[str, Any]) -> dict[str, Any]:
    """The settings that `module` and `config` name, if they are given, and over them the rest of `given`."""
    rest = dict(given)
    module, name = rest.pop("module", None), rest.pop("config", None)
    if module is None and name is None:
        return rest
    if not isinstance(name, str) or name not in _CONFIGS:
        found = "--module needs --config" if name is None else f"--config is {str(name)[:100]!r}"
        raise DroplessError(f"{found}; torchtitan's configs that run here are {', '.join(_CONFIGS)}.")
    family = next(family for family in ("llama3", "llama4", "deepseek_v3", "qwen3") if name.startswith(family))
    if module not in (None, family, f"torchtitan.models.{family}"):
        raise DroplessError(f"--module is {str(module)[:100]!r}, but --config {name} belongs to --module {family}.")
    if "preset" in rest:
        raise DroplessError(f"Give the preset {str(rest['preset'])[:100]!r} or --config {name}, not both.")

    named = dict(_CONFIGS[name])
    # A trial on the test data should not need a download that the user never named.
    if rest.get("training.dataset") == "c4_test" and not Path(named["model.hf_assets_path"]).exists():
        named["model.hf_assets_path"] = _TEST_TOKENIZER
    return {key: value for key, value in named.items() if key not in rest} | rest
