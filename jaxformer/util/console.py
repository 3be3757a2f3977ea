"""Progress and warnings go through the logger `jaxformer`, to standard error."""

import logging
import sys


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: the progress bar swaps the stream, to keep messages above itself.
        print(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


def show_progress() -> None:
    """Print the package's messages, unless the program has given its logger a handler of its own."""
    logger = logging.getLogger("jaxformer")
    if not logger.handlers:
        logger.addHandler(_StandardError())
        logger.propagate = False
        logger.setLevel(logger.level or logging.INFO)
