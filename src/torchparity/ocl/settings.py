"""The device's environment variables."""

import os
from pathlib import Path

PREFIX = "TORCHPARITY_OCL_"


def setting(name: str, *choices: str) -> str:
    """The value of one of these variables. The first choice is the default."""
    value = os.environ.get(PREFIX + name, "").strip().lower() or choices[0]
    if value not in choices:
        raise ValueError(f"{PREFIX}{name} is {value!r}, and must be one of: {', '.join(choices)}.")
    return value


def program_cache() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TORCHPARITY_CACHE") or home / "torchparity") / "ocl"
