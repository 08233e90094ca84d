"""The interpreter that a `python:PATH` target names, and which operators it shares with this one. Imports no torch."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from torchparity.errors import TorchparityError, describe_exit

PREFIX = "python:"
# Overrides the other interpreter in a script of this target, which is how `bisect` runs one.
OTHER_VARIABLE = "TORCHPARITY_OTHER_PYTHON"
# These describe this environment, and would mix it into the other.
FOREIGN_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "PYTHONPLATLIBDIR", "PYTHONEXECUTABLE")
_OLDEST_PYTHON, _OLDEST_TORCH = (3, 10), (2, 4)
_TIMEOUT = 300
_MARK = "torchparity-answer "
_PROBE = f"""
import json, sys
sys.path[:] = [entry for entry in sys.path if entry]
answer = {{"python": sys.version_info[:2]}}
try:
    import torch
    answer["torch"] = str(torch.__version__)
    answer["schemas"] = [str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("aten::")]
except Exception as error:
    answer["error"] = type(error).__name__ + ": " + str(error)
print("\\n{_MARK}" + json.dumps(answer))
"""
# Succeeds if a `pip install --user` torch hides the interpreter's own, and is not the one that the user means: it is
# the reference itself, or the interpreter is a conda environment's.
_OWN_TORCH_IS_HIDDEN = """
import os, site, sys
from importlib.machinery import PathFinder
users = site.ENABLE_USER_SITE and PathFinder.find_spec("torch", [site.getusersitepackages()])
own = PathFinder.find_spec("torch", site.getsitepackages())
is_conda = os.path.isdir(os.path.join(sys.prefix, "conda-meta"))
sys.exit(not (users and own and (users.origin == sys.argv[1] or is_conda)))
"""


def interpreter_of(target: str) -> str | None:
    """None for any other kind of target. Links are not followed, since a virtual environment's python is one."""
    if not target.startswith(PREFIX):
        return None
    name = os.path.expanduser(target.removeprefix(PREFIX))
    if found := shutil.which(str(Path(name, "bin", "python")) if name and Path(name).is_dir() else name):
        return os.path.abspath(found)
    cause = "is not a program" if name and Path(name).exists() else "does not exist"
    raise TorchparityError(f"The interpreter {name!r} {cause}. Name one as in python:/other/env/bin/python.")


def clean_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in FOREIGN_VARIABLES}


def environment_for(python: str) -> dict[str, str]:
    """The variables for the interpreter of a `python:PATH` target. Its only torch may be a `--user` install."""
    return clean_environment() | ({"PYTHONNOUSERSITE": "1"} if _own_torch_is_hidden(python) else {})


@cache
def _own_torch_is_hidden(python: str) -> bool:
    reference = importlib.util.find_spec("torch")
    command = [python, "-c", _OWN_TORCH_IS_HIDDEN, (reference and reference.origin) or ""]
    with suppress(OSError, subprocess.SubprocessError):  # `_probe` says what is wrong with the interpreter
        subprocess.run(command, env=clean_environment(), input=b"", capture_output=True, timeout=_TIMEOUT, check=True)
        return True
    return False


def _probe(python: str, environment: dict[str, str]) -> dict[str, Any]:
    try:
        process = subprocess.run(
            [python, "-c", _PROBE], env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = error.strerror if isinstance(error, OSError) else f"it gave no answer in {_TIMEOUT} s"
        raise TorchparityError(f"Cannot run the interpreter {python}: {cause}.") from None
    found = re.search(f"^{_MARK}({{.*)$", process.stdout.decode(errors="replace"), re.MULTILINE)
    if not found:
        said = process.stderr.decode(errors="replace").strip().splitlines()[-1:]
        ending = " ".join([f"({describe_exit(process.returncode)}).", *said])
        raise TorchparityError(f"{python} is not a Python interpreter, or died importing torch {ending}")
    answer: dict[str, Any] = json.loads(found[1])
    if "torch" not in answer:
        raise TorchparityError(f"The interpreter {python} cannot import torch: {answer['error'][:300]}")
    if tuple(map(int, re.findall(r"\d+", answer["torch"])[:2])) < _OLDEST_TORCH:
        raise TorchparityError(f"{python} has torch {answer['torch']}, and the oldest that can be checked is 2.4.")
    if tuple(answer["python"]) < _OLDEST_PYTHON:
        version = ".".join(map(str, answer["python"]))
        raise TorchparityError(f"{python} is Python {version}, and the oldest that can be checked is 3.10.")
    if "error" in answer:
        raise TorchparityError(f"The torch of {python} cannot list its operators: {answer['error'][:300]}")
    return answer


def _by_name(schemas: list[str]) -> dict[str, str]:
    """Whether an integer may be symbolic makes no difference to eager."""
    named = {}
    for schema in schemas:
        base, _, overload = schema.partition("(")[0].removeprefix("aten::").partition(".")
        named[f"aten.{base}.{overload or 'default'}"] = re.sub(r"\bSym(Int|Bool)\b", lambda m: m[1].lower(), schema)
    return named


class TargetsTorch:
    """The torch that a target runs in. Unless that is another interpreter's, no operator is set apart."""

    def __init__(self, target: str) -> None:
        here = there = dict[str, Any](torch="", schemas=[])
        if python := interpreter_of(target):
            with ThreadPoolExecutor() as pool:
                here, there = pool.map(_probe, (sys.executable, python), (dict(os.environ), environment_for(python)))
        self.version: str = there["torch"]
        self._here, self._there = _by_name(here["schemas"]), _by_name(there["schemas"])

    def set_apart(self, ops: list[str], everything: bool) -> dict[str, str]:
        """Those of `ops`, and of their namesakes over there, that can't be compared, and why."""
        names = {op.split(".")[1] for op in ops}
        apart = {}
        for op in self._here.keys() & ops:
            if op not in self._there:
                apart[op] = f"missing from torch {self.version}"
            elif self._here[op] != self._there[op]:
                apart[op] = f"schema changed: {self._here[op]} here, {self._there[op]} in torch {self.version}"
        for op in self._there.keys() - self._here.keys():
            if everything or op.split(".")[1] in names:
                apart[op] = f"only in torch {self.version}"
        if apart and apart.keys() >= set(ops):
            raise TorchparityError(f"Nothing can be compared. {ops[0]}: {apart[ops[0]]}.")
        return dict(sorted(apart.items()))
