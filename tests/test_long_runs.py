"""Resuming, shards and Ray: each must end with the findings of one unbroken local run."""

import ipaddress
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from conftest import BACKENDS, Run, torchparity

from torchparity import TorchparityError
from torchparity.runs.ray_executor import RayExecutor, local_head_node
from torchparity.settings import Settings

pytestmark = pytest.mark.xdist_group("long runs")

OPS = "flip,cumsum,index_add,roll,masked_fill,tril,gather"
RUN = ("check", "planted.py:run", "--op", OPS, "--effort", "quick")
PLANTED = """
import time, torch

def run(op, args, kwargs):
    time.sleep(0.001)  # long enough to be cut short
    result = op(*args, **kwargs)
    return result.clone().add_(1) if "cumsum" in str(op) or "tril" in str(op) and result.numel() > 3 else result
"""
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def outcome(run):
    results, scripts = run.results, [run.script(finding).read_text() for finding in run.findings]
    return run.status, results["complete"], results["ops"], results["findings"], scripts


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Scripts hold the target's path, so all runs share it."""
    folder = tmp_path_factory.mktemp("long")
    (folder / "planted.py").write_text(PLANTED)
    return folder


def run_in(home, out, *arguments, env=None):
    return torchparity(*arguments, "--out", out, cwd=home, env=env)._replace(folder=out)


@pytest.fixture(scope="module")
def unbroken(home):
    run = run_in(home, home / "unbroken", *RUN)
    assert run.status == 1
    return outcome(run)


def start(home, out, *arguments, **options):
    command = [sys.executable, "-m", "torchparity", *RUN, "--out", out, *arguments]
    return subprocess.Popen(command, cwd=home, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def await_tasks(process, out, count):
    journal = out / "journal.jsonl"
    while not (journal.exists() and journal.read_bytes().count(b"\n") > count):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)


def test_resume_after_a_kill_and_a_torn_line(home, unbroken, tmp_path):
    await_tasks(process := start(home, tmp_path), tmp_path, 6)
    process.kill()
    process.communicate()
    os.truncate(journal := tmp_path / "journal.jsonl", journal.stat().st_size - 20)
    kept = journal.read_bytes()
    other = run_in(home, tmp_path, *RUN, "--resume", "--seed", 1)
    assert (other.status, "seed is 0, not 1" in other.output, journal.read_bytes()) == (2, True, kept)
    forgetful = run_in(home, tmp_path, "check", "missing.py:run")
    assert (forgetful.status, f"--resume --out {tmp_path}/unfinished-run-1" in forgetful.output) == (2, True)
    assert outcome(run_in(home, tmp_path / "unfinished-run-1", *RUN, "--resume", "--jobs", 1)) == unbroken
    assert (tmp_path / "unfinished-run-1" / "journal.jsonl").read_bytes().startswith(kept)


def test_resume_after_the_disk_refuses_more(home, unbroken, tmp_path):
    await_tasks(process := start(home, tmp_path), tmp_path, 1)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (6000, 6000))  # the command alone, not its jobs
    output, _ = process.communicate()
    assert (process.returncode, "--resume" in output, "Traceback" in output) == (2, True, False)
    assert outcome(run_in(home, tmp_path, *RUN, "--resume")) == unbroken


def test_shards_merge_into_the_whole(home, unbroken, tmp_path):
    parts = [run_in(home, tmp_path / str(number), *RUN, "--shard", f"{number}/2") for number in (1, 2)]
    assert parts[0].results["ops"].keys().isdisjoint(parts[1].results["ops"])
    assert outcome(run_in(home, tmp_path / "all", "merge", *(part.folder for part in parts))) == unbroken
    half = run_in(home, tmp_path / "half", "merge", parts[0].folder)
    assert (half.status, half.results["complete"], "missing" in half.output) == (2, False, True)
    other = run_in(home, tmp_path / "other", "check", f"{BACKENDS}/legal.py:run", "--op", "aten.neg.int")
    mixed = run_in(home, tmp_path / "mixed", "merge", parts[0].folder, other.folder)
    assert (mixed.status, "no part of the same run" in mixed.output) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [(("--shard", "0/2"), "from 1 to N"), (("--shard", "9/9"), "is empty"), (("--ray", "nonsense"), "HOST:PORT")],
)
def test_bad_options(check, options, message):
    run = check("cpu", "--op", "flip", *options)
    assert (run.status, message in run.output) == (2, True)


@pytest.fixture
def no_web_requests(monkeypatch):
    """Any request that a child makes ends at this proxy, and fails the test."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        yield
        assert select.select([proxy], [], [], 0)[0] == []


def test_a_local_ray_cluster_stays_on_loopback_and_leaves_nothing(home, unbroken, tmp_path, no_web_requests):
    await_tasks(process := start(home, tmp_path, "--ray", "local"), tmp_path, 1)
    family, addresses = psutil.Process(process.pid).children(recursive=True), []
    for member in (psutil.Process(process.pid), *family):
        with suppress(psutil.Error):
            addresses += [c.laddr.ip for c in member.net_connections() if c.status == psutil.CONN_LISTEN]
    process.communicate()
    assert addresses
    assert [ip for ip in addresses if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback] == []
    assert outcome(Run(process.returncode, "", tmp_path)) == unbroken
    _, alive = psutil.wait_procs(family, timeout=20)
    assert [member for member in alive if member.status() != psutil.STATUS_ZOMBIE] == []


def test_a_local_cluster_when_ray_was_imported_or_started_first(monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    import ray

    addresses, executor = [], RayExecutor("local", Settings("cpu"), 1)
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True)  # as after an ordinary import
    monkeypatch.setattr("ray._private.services.node_ip_address_from_perspective", lambda *_: "the network's")
    monkeypatch.setattr(ray, "init", lambda *_, **__: addresses.append(ray.util.get_node_ip_address()))
    monkeypatch.setattr(ray, "cluster_resources", dict)
    with executor:
        assert ipaddress.ip_address(addresses.pop()).is_loopback
    assert ray.util.get_node_ip_address() == "the network's"
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    with pytest.raises(TorchparityError, match="already running"), executor:
        pass


def test_a_ray_node_killed_midway_changes_nothing(home, unbroken, tmp_path, monkeypatch, no_web_requests):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    from ray.cluster_utils import Cluster

    options = {"num_cpus": 1, "object_store_memory": 80 << 20}
    with local_head_node():
        cluster = Cluster(initialize_head=True, head_node_args=options | {"include_dashboard": False})
    try:
        node = cluster.add_node(**options)
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        await_tasks(process := start(home, tmp_path, "--ray", cluster.address), tmp_path, 1)
        while not any("runs.serving" in " ".join(child.cmdline()) for child in raylet.children(recursive=True)):
            assert process.poll() is None
            time.sleep(0.05)
        for member in (raylet, *raylet.children(recursive=True)):
            with suppress(psutil.Error):
                member.send_signal(signal.SIGKILL)
        output, _ = process.communicate()
    finally:
        cluster.shutdown()
    assert outcome(Run(process.returncode, output, tmp_path)) == unbroken
