"""Spare Triton's interpreter two kinds of work that change no result. They took 40% of its time."""

import dataclasses
import functools
import importlib.util


def drop_idle_work():
    if importlib.util.find_spec("triton") is None:
        return
    import triton
    from triton.runtime import interpreter

    if triton.__version__ != "3.7.1":  # what follows was read from this release's private code
        return

    # Each integer operation is redone in 64 bits, for an assertion that is discarded unless `debug` is set.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # Each call of a device function patches all of `triton.language` again, though patches last until the launch ends.
    patch_once = interpreter._patch_lang = functools.cache(interpreter._patch_lang)
    launch = interpreter.GridExecutor.__call__

    def launch_and_forget(self, *args, **kwargs):
        try:
            return launch(self, *args, **kwargs)
        finally:
            patch_once.cache_clear()

    interpreter.GridExecutor.__call__ = launch_and_forget
