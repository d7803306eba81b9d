"""Train one model in bf16 and in 8 bits, or with Muon, and compare the validation losses.

    python benchmarks/convergence.py                     bf16, float8 and mxfp8, each with two seeds
    python benchmarks/convergence.py float8_blockwise    bf16 and this recipe
    python benchmarks/convergence.py bf16_moments        bf16, and the same with bf16 moments; or bf16_sums
    python benchmarks/convergence.py muon@2e-3 --against adamw@2e-3  these optimizers at these rates
    python benchmarks/convergence.py -- --training.steps 2000       any setting of `dropless train`

The model has 104M parameters in four layers of 32 experts, and no product in it is one that `float8` spares. It reads
30M bytes of the built-in text, once. The runs share one GPU at the same time. A table is printed, and the curves are
drawn in OUT/convergence.svg.
"""

import argparse
import itertools
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

SETTINGS = {
    "preset": "moe_1b",
    "model.dim": 512,
    "model.n_layers": 4,
    "model.n_heads": 8,
    "model.n_kv_heads": 2,
    "model.top_k": 2,
    "model.vocab_size": 384,
    "training.seq_len": 256,
    "training.local_batch_size": 32,
    "training.steps": 3664,
    "optimizer.lr": 1e-3,
    "lr_scheduler.warmup_steps": 200,
    "lr_scheduler.decay_ratio": 0.5,
    "compile.enable": False,  # compiling would take longer than it saves
    "checkpoint.enable": False,
    "metrics.log_freq": 400,
    "validation.enable": True,
    "validation.local_batch_size": 128,
    "validation.steps": -1,
    "validation.freq": 400,
}
KINDS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "bf16_moments": {"optimizer.state_dtype": "bfloat16"},
    "bf16_sums": {"optimizer.gradient_dtype": "bfloat16"},
    "adamw": {"optimizer.name": "AdamW"},
    "muon": {"optimizer.name": "Muon"},
}
COLOURS = ("#222222", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00")
Curve = list[tuple[int, float]]  # tokens, validation loss
Curves = dict[tuple[str, int], Curve]  # by recipe and seed


def settings_of(name: str) -> dict[str, Any]:
    """`name` is a recipe or one of the `KINDS`, perhaps with a learning rate after an @."""
    kind, _, rate = name.partition("@")
    return KINDS.get(kind.lower(), {"quantize.recipe": kind}) | ({"optimizer.lr": float(rate)} if rate else {})


def run(settings: dict[str, Any], flags: list[str]) -> Curve:
    # Imported here, so that the first process starts the others without waiting for torch.
    from dropless.train.cluster.launch import showing_notices
    from dropless.train.settings.arguments import read_arguments
    from dropless.train.trainer import Trainer

    with showing_notices():
        Trainer(None, settings | read_arguments(flags)).fit()
    return read_curve(Path(settings["job.dump_folder"]))


def read_curve(folder: Path) -> Curve:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(row["tokens"], row["val_loss"]) for row in rows if "val_loss" in row]


def gaps(curves: Curves) -> Curves:
    """How far each loss is above the first run's with the same seed, in percent."""
    first, _ = next(iter(curves))
    return {
        (recipe, seed): [
            (tokens, 100 * (loss / base - 1))
            for (tokens, loss), (_, base) in zip(curve, curves[first, seed], strict=True)
        ]
        for (recipe, seed), curve in curves.items()
    }


def draw(curves: Curves) -> str:
    # The untrained model's loss would flatten the rest, unless a line needs it.
    curves = {name: curve[1:] if len(curve) > 2 else curve for name, curve in curves.items()}
    colours = dict(zip(dict.fromkeys(recipe for recipe, _ in curves), itertools.cycle(COLOURS), strict=False))
    legend = [
        f'<text x="{60 + 120 * i}" y="295" fill="{colour}" font-weight="bold">— {recipe}</text>'
        for i, (recipe, colour) in enumerate(colours.items())
    ]
    title = f"Difference from {next(iter(colours))} with the same seed, %"
    if len(curves) > len(colours):
        legend.append('<text x="840" y="295" text-anchor="end">dashed: seed 1</text>')
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 880 310" font-family="sans-serif" font-size="12">'
        f'<rect width="880" height="310" fill="white"/>{panel(curves, colours, "Validation loss, nats a byte", 60)}'
        f"{panel(gaps(curves), colours, title, 500)}{''.join(legend)}</svg>\n"
    )


def panel(curves: Curves, colours: dict[str, str], title: str, left: int) -> str:
    tokens, values = zip(*(point for curve in curves.values() for point in curve), strict=True)
    low, span = min(values), max(values) - min(values) or 1
    parts = [f'<text x="{left}" y="20" font-weight="bold">{title}</text>']
    for tick in range(5):
        x, y = left + 85 * tick, 250 - 54 * tick
        parts.append(f'<path d="M{left} {y}h340" stroke="#e5e5e5"/>')
        parts.append(f'<text x="{left - 6}" y="{y + 4}" text-anchor="end">{low + span * tick / 4:.2f}</text>')
        label = f"{max(tokens) * tick / 4e6:.3g}M" if tick else "0 tokens"
        parts.append(f'<text x="{x}" y="270" text-anchor="middle">{label}</text>')
    for (recipe, seed), curve in curves.items():
        points = " ".join(f"{left + 340 * x / max(tokens):.1f},{250 - 216 * (y - low) / span:.1f}" for x, y in curve)
        stroke = f'stroke="{colours[recipe]}" stroke-width="1.5" stroke-dasharray="{"5 3" if seed else "none"}"'
        parts.append(f'<polyline points="{points}" fill="none" {stroke}/>')
    return "".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", default=["float8", "mxfp8"])
    parser.add_argument("--against", default="bf16", help="the run with which the others are compared")
    parser.add_argument("--out", type=Path, default=Path("outputs/convergence"))
    parser.add_argument("--one-seed", action="store_true", help="leave out the runs with the second seed")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    runs = {
        (recipe, seed): {
            **settings_of(recipe),
            "debug.seed": seed,
            "job.dump_folder": str(options.out / (f"{recipe}_seed_{seed}" if seed else recipe)),
        }
        for seed in range(1 if options.one_seed else 2)
        for recipe in [options.against, *options.recipes]
    }
    with ProcessPoolExecutor(len(runs), multiprocessing.get_context("spawn")) as processes:
        started = {name: processes.submit(run, SETTINGS | own, flags) for name, own in runs.items()}
        curves = {name: future.result() for name, future in started.items()}
    print(f"| Run | Seed | Tokens | Validation loss | Against {options.against} |\n|---|---|---|---|---|")
    for (recipe, seed), gap in gaps(curves).items():
        tokens, loss = curves[recipe, seed][-1]
        print(f"| {recipe} | {seed} | {tokens:,} | {loss:.4f} | {gap[-1][1]:+.2f}% |")
    (options.out / "convergence.svg").write_text(draw(curves), encoding="utf-8")


if __name__ == "__main__":
    main()
