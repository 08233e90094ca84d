"""What the reports cost: writing them, beside results.json alone, and using the page, beside a small one.

python benchmarks/report.py DIR     # the folder of a real run with findings, which is repeated to each size
"""

import itertools
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import sync_playwright

from torchparity.reports.folder import OutputFolder, read_results, to_document
from torchparity.results import Results

SIZES = ((1, 2), (20, 50), (2000, 5000))
# From a key press until the frame after it has been drawn.
TYPE = """async (text) => {
  const start = performance.now(), search = document.getElementById("search");
  search.value = text;
  search.dispatchEvent(new Event("input", { bubbles: true }));
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""


def resized(real: Results, operators: int, findings: int) -> Results:
    ops = {f"{op}{n}": counts for n, (op, counts) in zip(range(operators), itertools.cycle(real.ops.items()))}
    copies = zip(range(findings), itertools.cycle(ops), itertools.cycle(real.findings))
    return replace(real, ops=ops, findings=[replace(finding, id=str(n), op=op) for n, op, finding in copies])


def milliseconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    real = read_results(Path(sys.argv[1]))
    print("operators  findings  page MB  json alone ms  all four files ms  open ms  slowest key ms")
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        folder, path = OutputFolder(Path(scratch)), Path(scratch) / "report.html"

        def measure(results: Results) -> str:
            alone = milliseconds(lambda: Path(scratch, "alone").write_text(json.dumps(to_document(results), indent=1)))
            whole = milliseconds(lambda: folder.write_results(results))
            opening = milliseconds(
                lambda: (page.goto("about:blank"), page.goto(path.as_uri()), page.evaluate(TYPE, ""))
            )
            key = max(page.evaluate(TYPE, "index raises"[:length]) for length in range(13))
            return f"{path.stat().st_size / 1e6:7.2f}  {alone:13.1f}  {whole:17.1f}  {opening:7.0f}  {key:14.0f}"

        for operators, findings in SIZES:
            print(f"{operators:9}  {findings:8}  {measure(resized(real, operators, findings))}")


if __name__ == "__main__":
    main()
