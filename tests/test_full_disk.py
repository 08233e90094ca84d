"""A full temporary folder. A limit on the size of files stands in for it, since that needs no privileges."""

import os
import resource
import subprocess
import sys

import pytest
from conftest import torchparity

from torchparity.sources.catalogue import write_catalogue

FILLS_THE_DISK = """
import resource, torch
torch.ones(2).sin()
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
torch.ones(2).cos()
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
torch.ones(2).tan()
print("the program ended")
"""


@pytest.mark.parametrize("command", [("record", "-o", "model.calls"), ("watch", "--target", "cpu")])
def test_calls_that_were_lost_make_no_short_run(tmp_path, command):
    run = torchparity(*command, "--", sys.executable, "-c", FILLS_THE_DISK, cwd=tmp_path)
    assert (run.status, "the program ended" in run.output) == (2, True), run.output
    assert run.output.count("\n") == 2 and "Cannot write to the temporary folder" in run.output
    assert not [path for path in tmp_path.rglob("*") if path.name in ("model.calls", "summary.md")]


@pytest.mark.parametrize("arguments", [("list", "ops"), ("record", "-o", "a.calls", "true"), ("watch", "true")])
def test_no_room_from_the_start(tmp_path, arguments):
    process = subprocess.run(
        [sys.executable, "-B", "-m", "torchparity", *arguments],
        cwd=tmp_path,
        env=os.environ | {"TORCHPARITY_CACHE": str(tmp_path)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10)),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 2
    assert process.stderr.splitlines()[-1].startswith("Error: Cannot write to the temporary folder")


def test_no_room_for_the_trace(tmp_path):
    with pytest.raises(SystemExit, match="Cannot write to the temporary folder"):
        write_catalogue(tmp_path / "missing" / "seeds.zip", {}, {})
