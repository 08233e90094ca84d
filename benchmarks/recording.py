"""What `record` and `watch` cost, beside the plain program in the same run. Run it alone on the machine.

It needs `transformers`, and downloads two models.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

TORCHPARITY = [sys.executable, "-m", "torchparity"]
TRAINING = Path(__file__).with_name("training.py")
MODELS = ("distilbert/distilgpt2", "microsoft/resnet-50")
# Every operator is repeated on this target, so the whole step is done twice.
TARGET = "def run(op, args, kwargs):\n    return op(*args, **kwargs)\n"


class Run(NamedTuple):
    losses: list[float]
    first_seconds: float
    # The median of the steps after the first.
    seconds: float
    # The peak halfway, and after the last step.
    megabytes: tuple[float, float]


def run(wrapper: list[str], program: list[str], folder: str) -> Run:
    command = [*TORCHPARITY, *wrapper, "--", *program] if wrapper else program
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{process.stderr}")
    steps = [json.loads(line) for line in process.stdout.splitlines()]
    seconds = [step["seconds"] for step in steps]
    megabytes = steps[len(steps) // 2]["megabytes"], steps[-1]["megabytes"]
    return Run([step["loss"] for step in steps], seconds[0], statistics.median(seconds[1:]), megabytes)


def compare(program: list[str], wrappers: dict[str, list[str]], folder: str, rounds: int) -> None:
    """In turns, since a step's time varies from one process to the next."""
    wrappers = {"plain": [], **wrappers}
    runs = [{name: run(wrapper, program, folder) for name, wrapper in wrappers.items()} for _ in range(rounds)]
    for name in wrappers:
        pairs = [(turn[name], turn["plain"]) for turn in runs]
        if any(measured.losses != plain.losses for measured, plain in pairs):
            raise SystemExit(f"{name} changed the losses")
        ratios = [measured.seconds / plain.seconds for measured, plain in pairs]
        first = statistics.median(measured.first_seconds / plain.first_seconds for measured, plain in pairs)
        seconds = statistics.median(measured.seconds for measured, _ in pairs)
        halfway, last = max(measured.megabytes for measured, _ in pairs)
        print(
            f"  {name:16} {seconds:.2f} s a step, {statistics.median(ratios):.2f}x ({min(ratios):.2f} to"
            f" {max(ratios):.2f}; first step {first:.2f}x); {halfway:.0f} MB halfway and {last:.0f} MB at the end"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--steps", default="10")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ocl", action="store_true", help="also watch the program on the ocl device")
    options = parser.parse_args()
    os.environ["PYTHONWARNINGS"] = "ignore"
    for model in options.model or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "target.py").write_text(TARGET)
            program = [sys.executable, str(TRAINING), model, "--steps", options.steps]
            print(model)
            wrappers = {
                "record": ["record", "-o", "model.calls"],
                "watch --target": ["watch", "--target", "target.py:run"],
            }
            compare(program, wrappers, folder, options.rounds)
            print(f"  the recording has {Path(folder, 'model.calls').stat().st_size / 1000:.0f} kB")
            if options.ocl:
                on_ocl = [*program, "--device", "ocl", "--import", "torchparity.ocl"]
                compare(on_ocl, {"watch": ["watch"]}, folder, options.rounds)


if __name__ == "__main__":
    main()
