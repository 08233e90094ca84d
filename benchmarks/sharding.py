"""The validator of DTensor's rules beside PyTorch's own, whole process against whole process. Run it alone.

`speed` takes minutes, nearly all of them PyTorch's. `sweep [OPTION]...` runs `--all-registered`. The default is both.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import psutil
from checker import peak_megabytes, seconds_of

from torchparity.sharding.results import VERDICTS

OURS = [sys.executable, "-m", "torchparity", "sharding"]
PYTORCHS = [sys.executable, "-m", "torch.distributed.tensor._ops.strategy_validation", "--device", "cpu"]
WORKLOAD = ["--op", "max,min,maximum,add", "--world-size", "2"]


def validate(*options: str) -> tuple[float, float, dict]:
    """The seconds, the peak megabytes of the largest process, and the results."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(options[options.index("--out") + 1] if "--out" in options else scratch)
        start = perf_counter()
        parent = psutil.Popen([*OURS, "--out", scratch, *options], stdout=subprocess.DEVNULL)
        peak = 0.0
        while parent.poll() is None:
            try:
                peak = max(peak, *(peak_megabytes(each.pid) for each in (parent, *parent.children(recursive=True))))
                parent.wait(0.25)
            except (psutil.TimeoutExpired, psutil.NoSuchProcess):
                continue
        seconds = perf_counter() - start
        results = json.loads((out / "results.json").read_text())
    if not results["complete"]:
        raise SystemExit(f"sharding {' '.join(options)} did not finish")
    return seconds, peak, results


def describe(results: dict) -> str:
    operators = results["operators"].values()
    compared = [entry for entry in operators if not entry["not_compared"]]
    counts = ", ".join(f"{sum(entry[key] for entry in operators):,} {key}" for key in VERDICTS)
    samples = sum(entry["samples"] for entry in operators)
    return f"{len(compared):,} of {len(operators):,} overloads compared, on {samples:,} samples; rules: {counts}"


def speed() -> None:
    runs = [validate(*WORKLOAD) for _ in range(3)]
    ours, alone = statistics.median(seconds for seconds, _, _ in runs), validate(*WORKLOAD, "--jobs", "1")[0]
    print(f"torchparity: {ours:.1f} s, and {alone:.1f} s with --jobs 1\n  {describe(runs[0][2])}", flush=True)
    theirs = seconds_of([*PYTORCHS, *WORKLOAD])
    print(f"PyTorch's validator: {theirs:.1f} s, {theirs / ours:.1f}x as long; {theirs / alone:.1f}x with --jobs 1")


def sweep(*options: str) -> None:
    seconds, peak, results = validate("--all-registered", "--jobs", "2", *options)
    print(f"--all-registered: {seconds:.0f} s, largest process {peak:.0f} MB\n  {describe(results)}")


def main() -> None:
    seconds_of([*OURS[:3], "list", "ops"])  # the trace of PyTorch's samples is made once, and is not timed
    part, *options = sys.argv[1:] or ["both"]
    if part in ("speed", "both"):
        speed()
    if part in ("sweep", "both"):
        sweep(*options)


if __name__ == "__main__":
    main()
