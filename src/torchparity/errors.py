"""The one error that users see, and the wording of "did you mean"."""

import difflib
import signal
from collections.abc import Iterable
from contextlib import suppress


class TorchparityError(Exception):
    """The job could not run. The message names the cause and, where there is one, the remedy."""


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
