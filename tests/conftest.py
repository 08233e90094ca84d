import json
import os
import re
import signal
import subprocess
import sys
import tempfile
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
    if arguments[0] in ("check", "fuzz") and {"--jobs", "--ray", "--help"}.isdisjoint(command):
        command += ["--jobs", "1"]  # the tests keep every core busy, and each job imports torch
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


# One import of torch serves many scripts, each in a fork of its own. Each leaves what it printed in a file.
_RUN_SCRIPTS = """
import os, resource, runpy, sys, traceback, torch
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
torch.set_num_threads(1)
if len(sys.argv) > 3:  # its first call imports for a second
    torch.testing.assert_close(torch.ones(1), torch.ones(1))
for number, path in enumerate(sys.argv[2:]):
    if (child := os.fork()) == 0:
        log = os.open(os.path.join(sys.argv[1], str(number)), os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1), os.dup2(log, 2)
        status = 0
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as ending:
            print(ending.code)
            status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        except BaseException:
            traceback.print_exc()
            status = 1
        sys.stdout.flush(), sys.stderr.flush(), os._exit(status)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def script_statuses(paths, env=None):
    """How each script exits. One that fails must fail as its heading says, or it is itself broken."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"} | (env or {})
    with tempfile.TemporaryDirectory() as logs:
        process = subprocess.run(
            [sys.executable, "-c", _RUN_SCRIPTS, logs, *paths], capture_output=True, text=True, env=environment
        )
        statuses = dict(zip(paths, map(int, process.stdout.split()), strict=True))
        for number, (path, status) in enumerate(statuses.items()):
            if status:
                assert_fails_as_promised(path, status, Path(logs, str(number)).read_text(errors="replace"))
    return statuses


def assert_fails_as_promised(path, status, output):
    about, results = Path(path).read_text().splitlines()[:2]
    kind, actual = re.search(r": (\w+); ", about)[1], results.partition("; target: ")[2]
    if kind == "crash" and (name := re.search(r"SIG\w+", actual)):
        fails = status == -signal.Signals[name[0]] or f"terminated with signal {name[0]}" in output
    elif kind == "crash" and actual.startswith("left the device unusable"):
        fails = actual.partition(": ")[2][:40] in output and "refused, as on the CPU" not in output
    elif kind == "crash":
        fails = actual == f"exited with status {status}" or "the process ended during the call" in output
    elif kind == "raises":
        fails = actual.partition(": ")[2].partition("#")[0][:40] in output and actual.partition(":")[0] in output
    elif kind == "hang":  # of ranks, one may end with its own error while the other waits
        fails = "Timeout (" in output or ("a rank waits" in actual and "ProcessRaisedException" in output)
    else:
        fails = ("accepted a call that the CPU refuses" if kind == "accepts" else "AssertionError") in output
    assert fails, f"{path} promises {kind} ({actual}), but exits {status} with:\n{output[-2000:]}"
