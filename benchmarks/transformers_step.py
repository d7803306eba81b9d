"""Time transformers' training step on the work of `step.py`, and print one line of JSON for each kind of attention.

    python benchmarks/transformers_step.py gpt_oss_20b --layers 3 --microbatch 2 --attention flex_attention

Random weights in bf16, with bf16 gradients and fused AdamW's bf16 state, which favours transformers; `grouped_mm`
experts; clipping; up to 16 sequences of 4,096 random tokens a step; no recomputation.
"""

import argparse
import json
import time

import torch
import transformers

from dropless.models.huggingface.config import config_json, export_format
from dropless.train.cluster.launch import local_device
from dropless.train.job import model_config
from dropless.train.settings import build_config

DEVICE = local_device()


def random_model(preset: str, layers: int) -> transformers.PreTrainedModel:
    ours = model_config(build_config({"preset": preset, "model.n_layers": layers}))
    config = transformers.AutoConfig.for_model(**config_json(ours, export_format(ours)))
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    model.set_experts_implementation("grouped_mm")
    return model


def tokens_per_second(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batches: torch.Tensor) -> float:
    def step(microbatches: torch.Tensor) -> None:
        for tokens in microbatches:
            (model(tokens, labels=tokens, use_cache=False).loss / len(microbatches)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        norm.item()

    step(batches[:2])
    start = time.perf_counter()
    step(batches)
    return batches.numel() / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset")
    parser.add_argument("--layers", type=int, required=True)
    parser.add_argument("--microbatch", type=int, default=1)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--attention", nargs="+", default=["sdpa", "flex_attention"])
    options = parser.parse_args()
    model = random_model(options.preset, options.layers)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    shape = 16 // options.microbatch, options.microbatch, options.length
    for attention in options.attention:
        model.set_attn_implementation(attention)
        speed = tokens_per_second(model, optimizer, torch.randint(model.config.vocab_size, shape, device=DEVICE))
        figures = {"preset": options.preset, "attention": attention, "tokens_per_s": round(speed)}
        print(json.dumps(figures | {"parameters": model.num_parameters()}), flush=True)


if __name__ == "__main__":
    main()
