"""The checker's speed and memory, each beside a peer in the same run. Run it alone on the machine."""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import psutil

CHECK = [sys.executable, "-m", "torchparity", "check", "cpu", "--jobs", "2"]
# Forward, backward, indexing, reducing, pointwise and list operators.
MIX = "index_add,masked_scatter,flip,max,cumsum,mm,remainder,nll_loss,_foreach_mul,softmax,cat,gather"
ONE_OPERATOR = ("flip", "index_add", "aten.max.dim", "add")


class Run(NamedTuple):
    seconds: float
    cases: int
    parent_megabytes: float
    largest_megabytes: float
    results: dict


def seconds_of(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def check(*options: str) -> Run:
    """Run the command, watching the peak resident memory of every process that it starts."""
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        parent = psutil.Popen([*CHECK, *options, "--out", out], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        peaks: dict[int, float] = {}
        while True:
            try:
                for process in (parent, *parent.children(recursive=True)):
                    peaks[process.pid] = max(peaks.get(process.pid, 0), peak_megabytes(process.pid))
                parent.wait(0.5)
                break
            except (psutil.TimeoutExpired, psutil.NoSuchProcess):
                if parent.poll() is not None:
                    break
        seconds = time.perf_counter() - start
        results = json.loads((Path(out) / "results.json").read_text())
    if results["findings"] or not results["complete"]:
        raise SystemExit(f"check cpu {' '.join(options)} had findings or did not finish")
    cases = sum(counts["passed"] for counts in results["ops"].values())
    return Run(seconds, cases, peaks[parent.pid], max(peaks.values()), results)


def peak_megabytes(pid: int) -> float:
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return 0
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), 0)


def bare_loop(threads: int) -> float:
    """Cases a second in one process: each float32 OpInfo sample run twice and compared. Imports are not timed."""
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    cases, start = 0, time.perf_counter()
    for entry in op_db:
        if torch.float32 not in entry.supported_dtypes("cpu"):
            continue
        for sample in entry.sample_inputs("cpu", torch.float32):
            try:
                first, second = (entry(sample.input, *sample.args, **sample.kwargs) for _ in range(2))
                torch.testing.assert_close(first, second, equal_nan=True)
            except Exception:
                pass  # random and uninitialised results differ; the time was spent all the same
            cases += 1
    return cases / (time.perf_counter() - start)


def main() -> None:
    if sys.argv[1:2] == ["bare"]:
        print(bare_loop(int(sys.argv[2])))
        return
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHPARITY_CACHE"] = cache
        print(f"tracing, once for each torch build: {seconds_of([*CHECK[:3], 'list', 'ops']):.0f} s")

        loops = ([sys.executable, __file__, "bare", threads] for threads in "12")
        bare = max(float(subprocess.run(loop, check=True, capture_output=True).stdout) for loop in loops)
        sweep = check("--effort", "quick")
        rate = sweep.cases / sweep.seconds
        print(f"bare loop: {bare:,.0f} cases/s")
        print(f"quick sweep: {sweep.cases:,} cases in {sweep.seconds:.0f} s, {rate:,.0f} cases/s, {rate / bare:.2f}x")
        print(f"  largest process {sweep.largest_megabytes:.0f} MB, parent {sweep.parent_megabytes:.0f} MB")

        few, many = (check("--op", MIX, "--effort", effort) for effort in ("quick", "normal"))
        rate = many.cases / many.seconds
        print(f"a mix at normal effort: {rate:,.0f} cases/s, {rate / bare:.2f}x")
        for run in (few, many):
            print(f"  parent at {run.cases:,} cases: {run.parent_megabytes:.0f} MB")

        importing = min(seconds_of([sys.executable, "-c", "import torch"]) for _ in range(3))
        print(f"import torch: {importing:.2f} s")
        for op in ONE_OPERATOR:
            seconds = min(seconds_of([*CHECK, "--op", op, "--out", cache]) for _ in range(3))
            print(f"  --op {op}: {seconds:.2f} s, {seconds / importing:.2f}x")


if __name__ == "__main__":
    main()
