"""How many wrong results the judge lets through, on a target whose first result is always grossly wrong.

    python benchmarks/judge.py [--effort quick|normal] [--jobs N] [OPERATOR...]

A case is valid if the CPU returns and the target found something to spoil. Each valid case should fail. Cases that
are skipped because the CPU crashes count as skipped too.
"""

import argparse
import json
import multiprocessing
import os
import sys
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import torch

from torchparity.calls.codec import from_json
from torchparity.calls.operators import ATTENTION, RECURRENT_LAYERS, RESIZES, UNINITIALISED
from torchparity.calls.signature import signature
from torchparity.judge.judge import Judge, judge_reference
from torchparity.judge.verdict import Status
from torchparity.planning.planner import Planner
from torchparity.settings import Effort, Settings
from torchparity.sources.catalogue import load_catalogue
from torchparity.sources.patterns import select_ops
from torchparity.workers.sandbox import Sandbox
from torchparity.workers.worker import Recipe

# An operator with fewer valid cases than this has no rate worth listing.
FEWEST_CASES = 20


def spoil(op, args, kwargs):
    """Adds |x| + 1 to each finite element of the first result, or else of the first argument that was written."""
    result = op(*args, **kwargs)
    first = result if result is not None else kwargs.get("out", args[0] if args else None)
    while isinstance(first, tuple | list) and first:
        first = first[0]
    is_float = isinstance(first, torch.Tensor) and first.is_floating_point() and first.itemsize > 1
    if not is_float or first.layout != torch.strided or 0 in first.stride() or not first.isfinite().any():
        raise NotImplementedError
    values = first.data
    values.copy_(torch.where(values.isfinite(), values + values.abs() + 1, values))
    return result


@cache
def sandboxes() -> tuple[Sandbox, Sandbox]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    return Sandbox(Recipe("cpu", memory=96 << 20), 3), Sandbox(Recipe(f"{__file__}:spoil"), 30)


def measure(effort: Effort, op: str) -> Counter[str]:
    """How many of one overload's valid cases passed, failed and were skipped."""
    reference, target = sandboxes()
    reference.refresh()
    target.refresh()
    seeds = [from_json(seed) for seed in json.loads(cache(load_catalogue)().seeds(op))]
    judge, counts = Judge(target.facts, reference, seeds), Counter[str]()
    for batch in Planner(op, seeds, Settings("cpu", effort=effort), reference).batches():
        counts[Status.SKIPPED] += sum(judge_reference(case.expected) is not None for case in batch)
        valid = [case for case in batch if case.expected.returned and not judge_reference(case.expected)]
        for case, actual in zip(valid, target.observe([case.call for case in valid])):
            counts[judge(case.call, case.expected, actual).status] += 1
    del counts[Status.UNSUPPORTED]
    return counts if counts[Status.PASSED] or counts[Status.FAILED] else Counter()


def rates(counts: Counter[str]) -> tuple[float, float]:
    """The shares that passed, and that passed or were skipped."""
    return counts[Status.PASSED] / counts.total(), 1 - counts[Status.FAILED] / counts.total()


def report(title: str, families: dict[str, Counter[str]]) -> None:
    def line(name: str, counts: Counter[str]) -> str:
        passed, unseen = rates(counts)
        return f"{name}: {counts.total():,} valid cases, {passed:.2%} passed, {unseen:.2%} passed or skipped"

    if families:
        print(line(f"{title}, {len(families)} families", sum(families.values(), Counter())))
    listed = [name for name, counts in families.items() if counts.total() >= FEWEST_CASES]
    for rate, wording in enumerate(("passed", "passed or skipped")):
        worst = sorted(listed, key=lambda name: rates(families[name])[rate], reverse=True)[:10]
        if worst := [name for name in worst if rates(families[name])[rate]]:
            print(" ", line(f"the {len(worst)} with most {wording}", sum(map(families.get, worst), Counter())))
            print("\n".join(f"    {line(name, families[name])}" for name in worst))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("operators", nargs="*")
    parser.add_argument("--effort", choices=("quick", "normal"), default="quick")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as in a job: with a BLAS pool, each worker would be a new interpreter
    catalogue = load_catalogue()
    ops = select_ops(catalogue, options.operators) if options.operators else list(catalogue.ops)
    ops = [op for op in ops if catalogue.ops[op]["tensors"]]
    groups: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for done, (op, counts) in enumerate(zip(ops, pool.map(partial(measure, Effort[options.effort.upper()]), ops))):
            if done % 100 == 0:
                print(f"{done:,} of {len(ops):,} overloads", file=sys.stderr)
            facts = signature(op)
            # Nothing is wrong with other garbage, and 2x + 1 can be another draw.
            is_open = facts.family in UNINITIALISED | RESIZES or (
                "nondeterministic_seeded" in facts.tags and facts.family not in ATTENTION | RECURRENT_LAYERS
            )
            if counts:
                groups["random or uninitialised" if is_open else "determined"][facts.family] += counts
    for title, families in sorted(groups.items()):
        report(title, families)


if __name__ == "__main__":
    main()
