"""Targets that abort, hang, race or keep state, and runs that are stopped."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
from conftest import script_statuses

from torchparity.calls.call import Call
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.workers.sandbox import Sandbox
from torchparity.workers.worker import Recipe

FLIP = ("--op", "aten.flip.default")


def only_finding(run):
    (finding,) = run.findings
    assert script_statuses([str(run.script(finding))]).popitem()[1] != 0
    return finding


ABORTS = """
if args[0].dtype == torch.bfloat16 and args[0].dim() == 0:
    print("kernel: bad descriptor", file=sys.stderr, flush=True)
    os.abort()
"""


def test_an_abort_is_a_finding_on_the_right_case(check, backend):
    run = check(backend(ABORTS), *FLIP)
    finding = only_finding(run)
    assert (finding["kind"], finding["traits"], finding["dtypes"]) == ("crash", ["0-d"], ["bfloat16"])
    assert "SIGABRT" in finding["summary"]
    assert finding["stderr"].endswith("kernel: bad descriptor")
    assert run.results["ops"]["aten.flip.default"]["passed"] > 500


def test_a_spawned_worker_is_replaced_after_an_abort_too(tmp_path, backend, monkeypatch):
    monkeypatch.setenv("TORCHPARITY_START", "spawn")
    calls = [Call.of("aten.flip.default", TensorSpec.of([1], dtype, ()), ()) for dtype in ("bfloat16", "float32")]
    with closing(Sandbox(Recipe(str(tmp_path / backend(ABORTS))), 30)) as sandbox:
        died, returned = sandbox.observe(calls)
    assert (died.message, returned.returned) == ("killed by SIGABRT", True)
    assert died.log.endswith("kernel: bad descriptor")


def test_a_segfault_and_an_exit_are_told_apart(check, backend):
    target = backend("""
if args[0].is_neg():
    __import__("ctypes").string_at(0)
if args[0].dtype == torch.int8:
    sys.exit(3)
""")
    assert {f["actual"] for f in check(target, *FLIP).findings} == {"killed by SIGSEGV", "exited with status 3"}


def test_a_hang_is_a_finding_and_the_run_goes_on(check, backend):
    run = check(backend("while args[0].numel() == 0: time.sleep(1)"), *FLIP, "--timeout", 2)
    finding = only_finding(run)
    assert (finding["kind"], finding["traits"]) == ("hang", ["empty"])
    assert run.results["ops"]["aten.flip.default"]["passed"] > 500


def test_a_race_is_reported_with_its_frequency(check, backend):
    target = backend("if args[0].dtype == torch.float32 and os.urandom(1)[0] < 50: return op(*args) + 1")
    failures, _, runs, _ = only_finding(check(target, *FLIP, "--effort", "quick"))["frequency"].split()
    assert 0.05 < int(failures) / int(runs) < 0.4


def test_a_stale_cache_is_shrunk_to_two_calls(check, backend):
    target = backend("return op(args[0], plans.setdefault((args[0].shape, len(args[1])), args[1]))", top="plans = {}")
    run = check(target, *FLIP)
    # It also raises, if the first call of some shape happens to be an invalid one.
    assert {finding["kind"] for finding in run.findings} - {"raises"} == {"value", "accepts"}
    assert all(finding["traits"] == ["earlier call"] for finding in run.findings)
    scripts = [run.script(finding) for finding in run.findings]
    assert all(script_statuses(scripts).values())
    assert {script.read_text().count("def earlier") for script in scripts} == {1}


def test_a_target_that_starts_threads_is_never_forked_after_loading(check, backend):
    top = "import threading\nthreading.Thread(target=time.sleep, args=(999,), daemon=True).start()\nhome = os.getpid()"
    assert check(backend("assert os.getpid() == home", top), *FLIP, "--effort", "quick").status == 0


def test_jobs_change_nothing_and_seeds_change_no_id(check, backend):
    target = backend("if args[0].storage_offset() and args[0].numel(): return op(*args, **kwargs)[..., None]")
    options = (target, "--op", "aten.flip.default,aten.neg.default", "--effort", "quick")
    one, two, other = (
        check(*options, "--jobs", jobs, "--seed", seed).results for jobs, seed in ((1, 5), (2, 5), (2, 6))
    )
    assert one | {"seconds": 0} == two | {"seconds": 0}
    assert other["ops"] != one["ops"]
    assert sorted(f["id"] for f in other["findings"]) == sorted(f["id"] for f in one["findings"]) != []


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_nothing_behind(tmp_path, backend, stop):
    target = backend("""
if "abs" in str(op) and args[0].numel() == 0: os.abort()
if "neg" in str(op):
    open("stuck", "w").close()
    time.sleep(999)
""")
    check = (
        f"{sys.executable} -m torchparity check {target} --op aten.abs.default,aten.neg.default --jobs 1 --timeout 999"
    )
    run = subprocess.Popen(
        ["bash", "-c", f"ulimit -S -c hard; exec {check}"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(lambda: (tmp_path / "stuck").exists() and list(tmp_path.glob("*/repros/*.py")))
    descendants = psutil.Process(run.pid).children(recursive=True)
    run.send_signal(stop)
    assert b"Traceback" not in run.communicate(timeout=60)[1]
    wait_until(lambda: all(map(is_gone, descendants)))
    assert not [name for name in os.listdir(tmp_path) if name.startswith("core")]
    if stop != signal.SIGKILL:
        results = json.loads((tmp_path / "torchparity-out" / "results.json").read_text())
        assert (run.returncode, results["complete"]) == (2, False)
        assert [finding["kind"] for finding in results["findings"]] == ["crash"]


def test_gradients_import_nothing_heavy_into_a_worker(check, backend):
    """Every task has new workers, so importing sympy in each would double the time of a sweep."""
    run = check(backend("assert 'sympy' not in sys.modules"), "--op", "aten.softmax.int", "--effort", "quick")
    assert run.findings == []


def test_a_script_fails_for_a_target_that_exits_with_status_0(check, backend):
    run = check(backend("if args[0].is_neg(): sys.exit()"), *FLIP, "--effort", "quick")
    assert only_finding(run)["actual"] == "exited with status 0"
    backend("pass")
    assert set(script_statuses([run.script(run.findings[0])]).values()) == {0}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("os.abort()", "runs no call at all"),
        (
            "if os.path.exists('wedged') or (args[0].is_neg() and open('wedged', 'w')): os.abort()",
            "runs no call at all",
        ),
        ("os.kill(os.getppid(), 9); time.sleep(9)", "The process that starts the workers was killed"),
        ("raise OSError(28, os.strerror(28))", "Cannot write to the temporary folder"),
    ],
    ids=["always dies", "dies from some point on", "fork server killed", "disk full"],
)
def test_broken_surroundings_get_one_message(check, backend, source, message):
    run = check(backend(source), "--op", "flip,roll,cumsum", "--effort", "quick", "--jobs", 1)
    assert (run.status, run.output.count(message), "Traceback" in run.output) == (2, 1, False), run.output


def test_a_talkative_target_has_its_log_capped(tmp_path, backend):
    target = backend("""
if args[0].is_neg():
    for _ in range(12):
        os.write(2, b"x" * 2**21); time.sleep(0.1)
    os.write(2, b" %d" % (os.fstat(2).st_size >> 20))
    os._exit(1)
""")
    with closing(Sandbox(Recipe(str(tmp_path / target)), 30)) as sandbox:
        (answer,) = sandbox.observe(
            [Call.of("aten.flip.default", TensorSpec.of([1], "float32")._replace(neg=True), (0,))]
        )
    assert int(answer.log.rpartition(" ")[2]) < 12
