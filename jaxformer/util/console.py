"""Progress and warnings go through the logger `jaxformer`, to standard error."""

import contextlib
import logging
import sys


def tell(text: str) -> None:
    """Print to standard error. A closed pipe or terminal is no reason to stop what is being told of."""
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr)  # looked up each time: the progress bar swaps it, to keep messages above itself


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def show_progress() -> None:
    """Print the package's messages, unless the program has given its logger a handler of its own."""
    logger = logging.getLogger("jaxformer")
    if not logger.handlers:
        logger.addHandler(_StandardError())
        logger.propagate = False
        logger.setLevel(logger.level or logging.INFO)
