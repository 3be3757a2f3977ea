"""The ways a run ends early. The command line turns each into an exit code."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A config, flag, file or argument is wrong. The message names the cause and the remedy (exit code 2)."""


class RunError(RuntimeError):
    """Training diverged or could not save. The last good checkpoint is intact (exit code 1)."""


class Interrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM stopped the program, after it saved what there was to save (exit code 128 + signal)."""

    def __init__(self, signal: int) -> None:
        super().__init__(f"stopped by signal {signal}")
        self.signal = signal


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or all of them."""
    known = list(known)
    if near := difflib.get_close_matches(name, known, n=1):
        return f"did you mean {near[0]}?"
    return f"choose from {', '.join(known)}."
