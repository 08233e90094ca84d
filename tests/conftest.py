import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

from torchparity.sources.catalogue import load_catalogue

BACKENDS = Path(__file__).parent / "backends"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        load_catalogue()  # traced once, before the workers each try


@pytest.fixture(scope="session")
def catalogue():
    return load_catalogue()


class Run(NamedTuple):
    status: int
    output: str
    folder: Path

    @property
    def results(self):
        return json.loads((self.folder / "results.json").read_text())

    @property
    def findings(self):
        return self.results["findings"]

    def script(self, finding):
        return self.folder / finding["repro"]


def torchparity(*arguments, cwd, env=None, expect_our_bug=False):
    command = [sys.executable, "-m", "torchparity", *map(str, arguments)]
    process = subprocess.run(
        command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=900
    )
    run = Run(process.returncode, process.stdout + process.stderr, Path(cwd) / "torchparity-out")
    assert expect_our_bug or "Our own bug" not in run.output, run.results["internal_errors"]
    return run


@pytest.fixture
def check(tmp_path):
    return lambda *arguments, env=None: torchparity("check", *arguments, cwd=tmp_path, env=env)


@pytest.fixture
def backend(tmp_path):
    """Writes a function target whose body is `source`, falling through to the CPU."""

    def write(source, top=""):
        body = "\n".join(f"    {line}" for line in source.strip().splitlines())
        text = (
            f"import os, sys, time, torch\n{top}\ndef run(op, args, kwargs):\n{body}\n    return op(*args, **kwargs)\n"
        )
        (tmp_path / "backend.py").write_text(text)
        return "backend.py:run"

    return write


# One import of torch serves many scripts, each in a fork of its own.
_RUN_SCRIPTS = """
import os, resource, runpy, sys, torch
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
torch.set_num_threads(1)
for path in sys.argv[1:]:
    if (child := os.fork()) == 0:
        os.dup2(2, 1)
        try:
            runpy.run_path(path, run_name="__main__")
        except (NameError, SyntaxError, ImportError):
            os._exit(99)
        except BaseException:
            os._exit(1)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def script_statuses(paths, env=None):
    """How each script exits. A script that is itself broken is an error, not a failure."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"} | (env or {})
    process = subprocess.run(
        [sys.executable, "-c", _RUN_SCRIPTS, *paths], capture_output=True, text=True, env=environment
    )
    statuses = dict(zip(paths, map(int, process.stdout.split()), strict=True))
    assert [path for path, status in statuses.items() if status == 99] == []
    return statuses
