"""One run on the local executor and on `--ray local`, and what would limit a large cluster. Run it alone.

python benchmarks/ray_overhead.py [OPTION]...    with other options for `check` than the usual ones
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

USUAL = ["cpu", "--op", "[ab]*"]


def run(out: Path, *options: str) -> tuple[float, float]:
    """Seconds in all, and of the command's own processor time."""
    command = [sys.executable, "-m", "torchparity", "check", *options, "--jobs", "2", "--exit-zero", "--out", out]
    start, own = time.perf_counter(), 0.0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        own = sum(process.cpu_times()[:2])
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} exited {process.returncode}")
    return time.perf_counter() - start, own


def main() -> None:
    options = sys.argv[1:] or USUAL
    subprocess.run([sys.executable, "-m", "torchparity", "list", "ops"], check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as scratch:
        local, ray = Path(scratch, "local"), Path(scratch, "ray")
        (local_seconds, _), (ray_seconds, own) = run(local, *options), run(ray, *options, "--ray", "local")
        first, second = (json.loads((out / "results.json").read_text()) for out in (local, ray))
        tasks = len((ray / "journal.jsonl").read_text().splitlines()) - 1
    cases = sum(counts["cases"] for counts in first["ops"].values())
    print(f"{len(first['ops'])} overloads, {cases:,} cases, {tasks} tasks of {2 * local_seconds / tasks:.1f} s each")
    print(f"local {local_seconds:.0f} s, Ray {ray_seconds:.0f} s: {ray_seconds / local_seconds - 1:+.0%}")
    print(f"the command itself, on Ray: {own:.1f} s of processor time, {own / tasks * 1e3:.0f} ms a task")
    # A CPU kernel that writes out of bounds spoils other cases in each run, which are then skipped.
    crashing = {fault["op"] for fault in first["reference_faults"] if fault["kind"] == "crash"}
    unexplained = []
    for op, counts in first["ops"].items():
        others = second["ops"][op]
        if differing := {key: (value, others[key]) for key, value in counts.items() if value != others[key]}:
            print(f"{op}{', whose CPU kernel crashes,' * (op in crashing)} differs: {differing}")
            unexplained += [op] * (op not in crashing)
    if unexplained or first["findings"] != second["findings"]:
        raise SystemExit("the two runs differ")


if __name__ == "__main__":
    main()
