"""The `dropless` command. Each subcommand reads its arguments and calls one function, imported when it is needed."""

import functools
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
import typer.core

from dropless import __version__
from dropless.messages import DroplessError
from dropless.train.cluster import launch
from dropless.train.settings.config import Config

app = typer.Typer(
    help="Train mixture-of-experts language models.",
    context_settings={"token_normalize_func": lambda word: word.replace("_", "-")},  # --top_k is --top-k
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class _TakesSettings(typer.core.TyperCommand):
    """A command whose other arguments are a preset or a file, and `--section.key` flags."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[PRESET | RUN] [FILE.toml ...]", "[--section.key VALUE ...]", "[OPTIONS]"]

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from dropless.train.settings.reference import settings_help

        for title, rows in settings_help().items():
            with formatter.section(title):
                formatter.write_dl(rows)


_settings_command = functools.partial(
    app.command, cls=_TakesSettings, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)

Nproc = Annotated[
    int | None,
    typer.Option(min=1, max=launch.MAX_LOCAL_RANKS, help="Start this many local ranks: on GPUs, shared if too few."),
]
Best = Annotated[bool, typer.Option("--best", help="The lowest validation loss, instead of the newest.")]
Base = Annotated[str | None, typer.Option(help="Where a LoRA run's base model is, if it has moved.")]


def _world_size_option(help: str) -> Any:
    return typer.Option(min=1, max=2**20, help=help)


@_settings_command()
def train(
    ctx: typer.Context,
    nproc: Nproc = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the settings and print the job as JSON.")] = False,
    world_size: Annotated[int | None, _world_size_option("The ranks that --dry-run checks for.")] = None,
    trace: Annotated[bool, typer.Option("--trace", help="With --dry-run: run one step on fake tensors.")] = False,
) -> None:
    """Train a model. With no arguments, a small demo on built-in text."""
    from dropless.train.job import describe
    from dropless.train.job.resuming import with_run_settings
    from dropless.train.plan import planned_job

    if not dry_run and (world_size is not None or trace):
        raise DroplessError("--world-size and --trace go with --dry-run. To start ranks, use --nproc or torchrun.")
    config = _config(ctx.args)
    if not dry_run:
        from dropless.train.callbacks.records import note_killed_ranks
        from dropless.train.trainer import Trainer

        if status := _on_every_rank(Trainer(config).fit, config, nproc):
            note_killed_ranks(Path(config.job.dump_folder), status)
        raise typer.Exit(status)
    ranks = world_size or _world_size(nproc)
    config = with_run_settings(config, ranks, refuse=False)
    if trace:
        from dropless.tools.trace import trace_step
        from dropless.train.plan.choices import with_gpu_defaults

        config = with_gpu_defaults(config)
    job = planned_job(config, ranks)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(describe(job) | (trace_step(job) if trace else {})))


@_settings_command()
def data(
    ctx: typer.Context,
    show: Annotated[int, typer.Option(min=0, help="How many documents to print, from the first.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with the documents' tokens.")] = False,
    nproc: Nproc = None,
    world_size: Annotated[int | None, _world_size_option("The ranks that steps are counted for.")] = None,
) -> None:
    """Show what a run would train on, loading no weights. Takes the arguments of train."""
    from dropless.tools.data import print_data

    print_data(_config(ctx.args), world_size or _world_size(nproc), show, as_json)


@_settings_command()
def verify(ctx: typer.Context, nproc: Nproc = None) -> None:
    """Check that a parallel layout computes what one process does. Takes the arguments of train."""
    from dropless.tools.verify import verify

    config = _config(ctx.args)
    raise typer.Exit(_on_every_rank(functools.partial(verify, config), config, nproc))


@app.command()
def bench(
    nproc: Nproc = None,
    small: Annotated[bool, typer.Option("--small", help="Use tiny sizes, as CPUs and shared GPUs always do.")] = False,
    compile: Annotated[bool, typer.Option("--compile", help="Compile the layers, as training does.")] = False,
) -> None:
    """Check the expert dispatches against each other, and time the links and a few layers, for a report."""
    from dropless.tools.bench import bench

    if _world_size(nproc) < 2:
        raise DroplessError("bench needs two ranks or more. Give --nproc with the number of GPUs, or use torchrun.")
    config = _config(["--comm.init_timeout_seconds", "300"])  # nothing here tokenises
    work = functools.partial(bench, small, compile, config.comm.init_timeout_seconds)
    raise typer.Exit(_on_every_rank(work, config, nproc))


@_settings_command()
def plan(
    ctx: typer.Context,
    world_size: Annotated[int, _world_size_option("How many GPUs there are.")],
    gpu: Annotated[
        str, typer.Option(help="a100, h100, h200 or b200, and any figures that differ: a100,memory=39,node=4.")
    ] = "h100",
    top: Annotated[int, typer.Option(min=1, max=1000, help="How many layouts to list.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Rank a job's layouts by whether they fit, then by speed.

    Takes the arguments of train. Degrees, batch sizes and checkpointing that are given as flags are held. Those of a
    preset or a file are varied.
    """
    from dropless.compat.torchtitan import setting_of
    from dropless.tools.plan import print_plan
    from dropless.train.settings.arguments import flag_keys

    print_plan(_config(ctx.args), set(map(setting_of, flag_keys(ctx.args))), world_size, gpu, top, as_json)


@_settings_command("eval")
def evaluate(
    ctx: typer.Context,
    dataset: Annotated[str, typer.Option(help="A file, folder or glob, or a hub data set.")],
    best: Best = False,
    base: Base = None,
    nproc: Nproc = None,
) -> None:
    """Print a model's loss, perplexity and accuracy on a data set, as JSON.

    The first argument is a run's folder, a Hugging Face folder, or a hub name. Settings are those of train.
    """
    from dropless.tools.evaluate import print_evaluation

    model, *settings = ctx.args or ["-"]
    if model.startswith("-"):
        raise DroplessError("Name the model first: dropless eval MODEL --dataset DATA [settings].")
    config = _config([*settings, f"--model.from_pretrained={model}", f"--validation.dataset={dataset}"])
    raise typer.Exit(_on_every_rank(functools.partial(print_evaluation, config, best, base), config, nproc))


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run's folder, or one checkpoint in it.")],
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    dtype: Annotated[str, typer.Option(help="bfloat16, float16 or float32.")] = "bfloat16",
    drop_bias: Annotated[
        bool, typer.Option("--drop-bias", help="Leave out a selection bias that the format cannot hold.")
    ] = False,
    best: Best = False,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write only the LoRA adapter, in PEFT's format.")] = False,
    base: Base = None,
) -> None:
    """Write a run's model as a folder that transformers loads."""
    from dropless.train.export import export

    export(run, out, dtype=dtype, drop_bias=drop_bias, best=best, adapter=adapter, base=base)
    print(f"Wrote {out}")


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help="A run's folder, a Hugging Face folder, or a hub name.")],
    prompt: Annotated[str | None, typer.Option(help="The text to continue, or with --chat the user's message.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Apply the chat template. With no --prompt, converse.")] = False,
    system: Annotated[str | None, typer.Option(help="With --chat, the system message.")] = None,
    base: Base = None,
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens to add.")] = 200,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.8,
    top_p: Annotated[float, typer.Option(help="Choose within this much probability.")] = 0.95,
    seed: Annotated[int, typer.Option(help="Decides the random choices.")] = 0,
) -> None:
    """Continue a text with a model, or chat with it."""
    from dropless.tools.generate import generate

    sampling: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p}
    generate(model, prompt, chat=chat, system=system, base=base, seed=seed, **sampling)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="A run's folder, or several to compare.")],
    output: Annotated[Path | None, typer.Option(help="The file to write, instead of RUN/report.html.")] = None,
) -> None:
    """Write one HTML page of a run's loss, throughput and expert load."""
    from dropless.tools.report import write_report

    print(f"Wrote {write_report(runs, output)}")


@app.command()
def upcycle(
    dense: Annotated[str, typer.Argument(help="A dense Llama, Mistral or Qwen: a Hugging Face folder or hub name.")],
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    experts: Annotated[int, typer.Option(min=1, help="Experts in each layer.")] = 8,
    top_k: Annotated[int, typer.Option(min=1, help="Experts that each token uses.")] = 2,
    seed: Annotated[int, typer.Option(min=0, help="Decides the routers' initial weights.")] = 0,
) -> None:
    """Turn a dense model into a mixture of experts. It computes the same function."""
    from dropless.tools.upcycle import upcycle

    upcycle(dense, out, experts=experts, top_k=top_k, seed=seed)
    print(f"Wrote {out}")


@app.callback(invoke_without_command=True)
def _version(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"dropless {__version__}")
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. A user's mistake ends in one message, with no traceback."""
    # As a short option, -h would also be found inside a setting's value, such as "- the".
    words = ["--help" if word == "-h" else word for word in (sys.argv[1:] if arguments is None else arguments)]
    with launch.showing_notices():
        try:
            app(words, prog_name="dropless")
        except Exception as error:
            launch.show_failure(error)
            if launch.launched_world_size() > 1:
                launch.abandon()
            sys.exit(1)


def _config(arguments: Sequence[str]) -> Config:
    from dropless.train.settings import build_config
    from dropless.train.settings.arguments import read_arguments

    given = read_arguments(arguments)
    try:
        return build_config(given)
    except DroplessError:  # a key or a value may be torchtitan's
        from dropless.compat.torchtitan import translate

        return build_config(translate(given))


def _world_size(nproc: int | None) -> int:
    launched = launch.launched_world_size()
    if nproc is not None and launched > 1:
        raise DroplessError(f"--nproc starts ranks, but a launcher has already started {launched}. Leave it out.")
    return nproc or launched


def _on_every_rank(work: Callable[[], object], config: Config, nproc: int | None) -> int:
    """Run `work` here, or in `nproc` new ranks. It fails by raising, or by returning False."""
    as_rank = functools.partial(_as_rank, work, config.comm.init_timeout_seconds)
    return launch.start_ranks(nproc, as_rank) if _world_size(nproc) > 1 and nproc else as_rank()


def _as_rank(work: Callable[[], object], timeout_seconds: int) -> int:
    with launch.outliving_output(), launch.joined_ranks(timeout_seconds):
        return int(work() is False)
