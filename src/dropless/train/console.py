"""What a run shows while it trains: a line for each logged step and, on a terminal, a progress bar under them."""

import contextlib
import re
import sys
from collections.abc import Iterator

import rich.console
import rich.progress
from rich.text import Text

from dropless.train.metrics import Record, worst_imbalance

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` as standard output can encode it. A model's sample or a run's name must not drive the terminal."""
    encoding = sys.stdout.encoding or "utf-8"
    return _CONTROL_CHARACTERS.sub("?", text.replace("\r\n", "\n")).encode(encoding, "replace").decode(encoding)


class Console:
    """Standard output. Ranks other than the first are `quiet`."""

    def __init__(self, *, quiet: bool, color: bool) -> None:
        self._console = rich.console.Console(quiet=quiet, no_color=not color, soft_wrap=True, highlight=False)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("training")
        self._steps = 0

    def say(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style))

    @contextlib.contextmanager
    def progress(self, done: int, steps: int) -> Iterator[None]:
        self._steps = steps
        self._bar.reset(self._task, total=steps, completed=done)
        with self._bar if self._console.is_terminal and not self._console.quiet else contextlib.nullcontext():
            yield

    def advance(self) -> None:
        self._bar.advance(self._task)

    def show(self, record: Record) -> None:
        parts = [
            (f"step {record['step']:>{len(str(self._steps))}}/{self._steps}", "bold"),
            (f"loss {record['loss']:.4f}", "green"),
            (f"grad norm {record['grad_norm']:.3f}", ""),
            (f"lr {record['lr']:.2e}", ""),
            (f"{record['tokens_per_s']:,.0f} tokens/s", "cyan"),
        ]
        if "mfu" in record:
            parts.append((f"MFU {record['mfu']:.1%}", "cyan"))
        if "peak_memory_gib" in record:
            parts.append((f"{record['peak_memory_gib']:.1f} GiB", ""))
        if "expert_load" in record:
            parts.append((f"busiest expert {worst_imbalance(record['expert_load']):.2f}x", ""))
        if "val_loss" in record:
            parts.append((f"val loss {record['val_loss']:.4f}", "magenta"))
        if record.get("skipped"):
            parts.append(("skipped: the loss or the gradient is not finite", "red"))
        self._console.print(Text("  ").join(Text(text, style) for text, style in parts))
