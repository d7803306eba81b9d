"""The two ways in which dropless tells a user something: a refusal and a notice."""

import functools
import logging

logger = logging.getLogger("dropless")


class DroplessError(ValueError):
    """A mistake that the user can mend. The command line prints the message without a traceback."""


@functools.cache
def notice(message: str) -> None:
    """Say, once per process, that something is not done the way the user might expect."""
    logger.warning(message)
