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
    # The peak after the second step, and after the last.
    megabytes: tuple[float, float]


def run(wrapper: list[str], program: list[str], folder: str) -> Run:
    command = [*TORCHPARITY, *wrapper, "--", *program] if wrapper else program
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{process.stderr}")
    steps = [json.loads(line) for line in process.stdout.splitlines()]
    seconds = [step["seconds"] for step in steps]
    megabytes = steps[1]["megabytes"], steps[-1]["megabytes"]
    return Run([step["loss"] for step in steps], seconds[0], statistics.median(seconds[1:]), megabytes)


def compare(program: list[str], wrappers: dict[str, list[str]], folder: str) -> None:
    plain = run([], program, folder)
    for name, wrapper in {"plain": [], **wrappers}.items():
        measured = run(wrapper, program, folder) if wrapper else plain
        if measured.losses != plain.losses:
            raise SystemExit(f"{name} changed the losses from {plain.losses} to {measured.losses}")
        ratios = measured.seconds / plain.seconds, measured.first_seconds / plain.first_seconds
        memory = "{:.0f} MB after step 2 and {:.0f} MB after the last".format(*measured.megabytes)
        print(f"  {name:16} {measured.seconds:.2f} s a step, {ratios[0]:.2f}x (first step {ratios[1]:.2f}x); {memory}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--steps", default="6")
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
            compare(program, wrappers, folder)
            print(f"  the recording has {Path(folder, 'model.calls').stat().st_size / 1000:.0f} kB")
            if options.ocl:
                compare([*program, "--device", "ocl", "--import", "torchparity.ocl"], {"watch": ["watch"]}, folder)


if __name__ == "__main__":
    main()
