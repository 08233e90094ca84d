"""The compiler targets: `compare` their speed and verdicts with one case a graph, or time a `sweep` of core operators.

Run it alone on the machine.
"""

import argparse
import ctypes
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as in a job, which must be able to fork

import torch

from torchparity.calls.codec import from_json
from torchparity.calls.signature import signature
from torchparity.calls.source import describe_call
from torchparity.checks.limits import Limits
from torchparity.checks.operator_check import OperatorCheck
from torchparity.findings.oracle import Oracle
from torchparity.judge.observation import USUAL
from torchparity.planning.planner import Planner
from torchparity.settings import Effort, Settings
from torchparity.sources.catalogue import load_catalogue
from torchparity.targets.compilers.model import graph_key
from torchparity.targets.compilers.requirements import COMPILERS
from torchparity.workers.sides import Sides

# Pointwise, reducing, indexing, writing, padding and backward operators. Each compiler gets some of them wrong.
MIX = (
    "remainder.Tensor max.dim index_put.default floor_divide_.Tensor constant_pad_nd.default nll_loss_backward.default"
)
_PR_SET_CHILD_SUBREAPER = 36


class Mix:
    """The cases that `check` runs for the operators of the mix, with their verdicts."""

    def __init__(self, target: str, effort: Effort) -> None:
        torch.set_num_threads(1)
        settings, catalogue = Settings(target, effort=effort), load_catalogue()
        self._sides = Sides(settings)
        self._backend = self._sides.backend
        self.trials = []
        start = time.perf_counter()
        for op in (f"aten.{name}" for name in MIX.split()):
            seeds = [from_json(document) for document in json.loads(catalogue.seeds(op))]
            reference = self._sides.reference(op)
            check = OperatorCheck(op, seeds, self._backend, reference, Limits(), settings)
            oracle = Oracle(self._backend, reference, seeds)
            for batch in check.trials(Planner(op, seeds, settings, reference).batches()):
                self.trials += [(oracle, trial) for trial in batch]
        self.seconds = time.perf_counter() - start
        self.one_for_each_graph = list({graph_key(entry[1].call): entry for entry in self.trials[::-1]}.values())
        self.failing = [entry for entry in self.trials if entry[1].verdict.difference]
        self._backend.start_operator()

    def alone(self, entry):
        """The same case in a graph of its own, through the public route, in a worker that stays warm."""
        oracle, trial = entry
        return oracle.judged(trial.call, trial.expected, self._backend.observe_publicly([(trial.call, USUAL)])[0])

    def afresh(self, entry):
        """Likewise in a new worker. Code that writes out of bounds can make a warm one die on a later case."""
        self._backend.start_operator()
        return self.alone(entry)

    def close(self) -> None:
        self._sides.close()


def _verdict(trial) -> str:
    difference = trial.verdict.difference
    return f"{difference.kind} {difference.severity}" if difference else trial.verdict.status.value


def compare(target: str, options: argparse.Namespace) -> None:
    """A third of the sample failed, a third is spread over the graphs, and the rest, which is timed, is from all."""
    started = time.perf_counter()
    mix, rng, count = Mix(target, Effort[options.effort.upper()]), Random(options.seed), options.count or 300
    pools = (mix.failing, mix.one_for_each_graph)
    pointed = {id(entry): entry for pool in pools for entry in rng.sample(pool, min(count // 3, len(pool)))}
    rest = [entry for entry in mix.trials if id(entry) not in pointed]
    warm_up, *sample = rng.sample([*pointed.values(), *rng.sample(rest, count + 1 - len(pointed))], count + 1)
    mix.alone(warm_up)
    verdicts, times = Counter(), []
    for entry in sample:
        if (start := time.perf_counter()) > started + options.seconds:
            break
        packed, single = entry[1], mix.alone(entry)
        times += [time.perf_counter() - start] * (id(entry) not in pointed)
        if _verdict(packed) != _verdict(single):
            print(f"  {_verdict(single)} in the warm worker, so again in a new one: {describe_call(packed.call)[:200]}")
            single = mix.afresh(entry)
        agree = _verdict(packed) == _verdict(single)
        verdicts[_verdict(packed) if agree else "disagreement"] += 1
        if not agree:
            print(f"  {describe_call(packed.call)[:300]}")
            for name, trial in (("packed", packed), ("alone", single)):
                print(f"    {name}: {_verdict(trial)} {trial.actual.message[:150]}", flush=True)
    public, cases, graphs = len(times) / sum(times), len(mix.trials), len(mix.one_for_each_graph)
    print(
        f"{target}: {cases:,} cases ({len(mix.failing):,} failing) on {graphs} graphs in {mix.seconds:.1f} s: "
        f"{cases / mix.seconds:.0f} cases/s against {public:.2f} alone, {cases / mix.seconds / public:.0f}x; "
        f"counting only graphs, {graphs / mix.seconds / public:.1f}x"
    )
    print(f"{target}: {verdicts.total() - verdicts['disagreement']} of {verdicts.total()} agree: {dict(verdicts)}")
    mix.close()


def sweep(target: str, options: argparse.Namespace) -> None:
    """Processor time of all processes, so that other load matters little. Linux only."""
    core = [op for op in load_catalogue().ops if "core" in signature(op).tags]
    ops = Random(options.seed).sample(core, min(options.count or len(core), len(core)))
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # workers are orphaned, and their time must still count
    with tempfile.TemporaryDirectory() as temporary:
        out = options.out / target if options.out else Path(temporary, "out")
        command = [sys.executable, "-m", "torchparity", "check", target, "--effort", "quick", "--op", ",".join(ops)]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([*command, "--jobs", str(options.jobs), "--out", out, "--exit-zero"], check=True)
        with suppress(ChildProcessError):
            while True:
                os.wait()
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(
        f"{target}: {len(ops)} of {len(core)} core operators in {seconds:.0f} processor seconds, "
        f"so all on two cores in {seconds / len(ops) * len(core) / 120:.1f} minutes; "
        f"largest process so far {after.ru_maxrss >> 10} MB"
    )


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (compare, sweep)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("targets", nargs="*", default=list(COMPILERS))
    parser.add_argument("--count", type=int, help="cases to compile alone, or operators to sweep")
    parser.add_argument("--effort", default="quick", choices=("quick", "normal"), help="of the mix")
    parser.add_argument("--seconds", type=float, default=3600, help="stop comparing a target after so long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="of the sweep")
    parser.add_argument("--out", type=Path, help="keep the sweep's findings here")
    arguments = parser.parse_args()
    for name in arguments.targets:
        measures[arguments.measure](name, arguments)
