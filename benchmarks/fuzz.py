"""`fuzz inductor` beside one `torch.compile` for each of the same programs. Linux only.

Run it alone on the machine. The time of `fuzz` includes starting, judging, shrinking and confirming. The peer only
compiles and runs, in as many processes as `fuzz` has jobs, and they are warm.
"""

import argparse
import ctypes
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from torchparity.reports.folder import read_results

_PR_SET_CHILD_SUBREAPER = 36


def seconds_to_compile(numbers: range, seed: int) -> float:
    """Those programs of the run, each through `torch.compile`."""
    import torch

    from torchparity.calls.gradients import gradients
    from torchparity.checks.fuzzing import usable_seeds
    from torchparity.planning.programs.generator import Recipe, grow_program
    from torchparity.planning.programs.vocabulary import FAVOURITES, other_operators
    from torchparity.settings import Settings
    from torchparity.sources.catalogue import load_catalogue
    from torchparity.targets.compilers import internals
    from torchparity.targets.compilers.model import model_for

    torch.set_num_threads(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # kernels warn of the programs' odd arguments
    internals.keep_quiet()
    internals.configure_inductor()
    catalogue = load_catalogue()
    seeds = {op: usable_seeds(catalogue.source(op)) for op in (*sorted(FAVOURITES), *other_operators(catalogue.ops))}
    seeds = {op: calls for op, calls in seeds.items() if calls}
    recipe = Recipe(seeds, (), Settings("inductor", seed=seed), frozenset(), True, True, True)
    calls = [grow_program(recipe, number) for number in numbers]
    torch.compile(lambda x: x + 1)(torch.ones(3))
    with tempfile.TemporaryDirectory() as cache:
        internals.keep_inductor_cache_in(cache)
        start = time.perf_counter()
        for call in calls:
            model = model_for(call, pure=False)
            inputs = model.inputs(lambda storage: storage)
            with suppress(Exception):  # some programs meet a bug
                outputs = torch.compile(model.module(), fullgraph=True, dynamic=call.dynamic)(*inputs)
                if call.grad:
                    gradients(outputs, [x for x in inputs if x.requires_grad])
        return time.perf_counter() - start


def main(options: argparse.Namespace) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # workers are orphaned, and their memory must still count
    limit = ["--programs", str(options.programs)] if options.programs else ["--minutes", str(options.minutes)]
    with tempfile.TemporaryDirectory() as temporary:
        out = options.out or Path(temporary, "out")
        command = ["fuzz", "inductor", *limit, "--seed", str(options.seed), "--jobs", str(options.jobs), "--out", out]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "torchparity", *command, "--exit-zero", "--no-defaults"], check=True)
        seconds = time.perf_counter() - start
        with suppress(ChildProcessError):
            while True:
                os.wait()
        results = read_results(out)
    largest = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
    each = options.count // options.jobs
    shares = [(range(job * each, (job + 1) * each), options.seed) for job in range(options.jobs)]
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        peer = sum(each / spent for spent in pool.starmap(seconds_to_compile, shares))
    rate = results.programs.cases / seconds
    causes = {finding.cause for finding in results.errors if len(finding.ops) > 1}
    print(f"fuzz: {results.programs.cases:,} programs in {seconds:.0f} s, {rate:.2f} a second")
    print(f"one torch.compile each: {peer:.2f} a second, so fuzz is {rate / peer:.1f}x as fast")
    print(f"causes of errors that need several operators: {len(causes)}; largest process: {largest} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--programs", type=int, help="in the place of --minutes")
    parser.add_argument("--count", type=int, default=80, help="programs that the peer compiles")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, help="keep the findings here")
    main(parser.parse_args())
