"""A progress bar for the time that a run waits for its data."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from dropless.messages import logger


@contextlib.contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances the bar. One plain line without a terminal, and nothing for work done ahead."""
    waited_for = threading.current_thread() is threading.main_thread()
    if not (waited_for and sys.stderr.isatty()):
        if waited_for:
            logger.info(label)
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(escape(label), total=total)
        yield lambda amount: bar.advance(task, amount)
