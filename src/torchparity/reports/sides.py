"""Both sides' results for a finding's example, as data for the HTML report."""

from typing import Any

from torchparity.engine.shrinker import Trial


def describe_sides(trial: Trial) -> dict[str, Any] | None:
    return None
