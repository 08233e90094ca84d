"""The one error that users see, and the wording of "did you mean"."""

import difflib
import signal
from collections.abc import Iterable
from contextlib import suppress


class TorchparityError(Exception):
    """The job could not run. The message names the cause and, where there is one, the remedy."""


class StartFailure(TorchparityError):
    """A worker did not start. On a device that is short of memory, those of other jobs may still work."""

    #: False if the cause is likely to be in the options or in the user's code.
    may_pass = True
    #: What is left of the task that its job was at, if that had begun.
    unfinished: object = None


def unknown(what: str, name: str, choices: Iterable[str], hint: str = "") -> TorchparityError:
    """An error for a misspelt name, with the nearest valid choice."""
    by_folded = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_folded, n=1, cutoff=0)
    suggestion = f" The nearest is {by_folded[nearest[0]]!r}." if nearest else ""
    return TorchparityError(f"Unknown {what} {name!r}.{suggestion} {hint}".rstrip())


def describe_exit(code: int) -> str:
    """How a process ended, from its status as `subprocess` gives it."""
    if code >= 0:
        return f"exited with status {code}"
    with suppress(ValueError):
        return f"killed by {signal.Signals(-code).name}"
    return f"killed by signal {-code}"
