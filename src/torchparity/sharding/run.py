"""A whole run of the validator. Imports no torch."""

import os
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from torchparity.reports.folder import OutputFolder
from torchparity.runs.executor import LocalExecutor
from torchparity.sharding.report import print_heading, print_operator
from torchparity.sharding.results import Method, OperatorResult, Options, Registered, Task, to_document
from torchparity.sources.catalogue import Catalogue, load_catalogue
from torchparity.sources.patterns import normalise, select_ops, split_patterns
from torchparity.sources.recorded_catalogue import RecordedCatalogue
from torchparity.sources.recording import read_recording

_JOB = "torchparity.sharding.job:Job"


def read_registry(options: Options) -> dict[str, Method]:
    with LocalExecutor(options, 1, _JOB) as executor:
        registered: Registered = executor.prepare()
        return registered.methods


def run_sharding(
    options: Options, patterns: Sequence[str] | None, composite: bool, jobs: int | None, folder: OutputFolder
) -> list[OperatorResult]:
    """`patterns` is None for every overload that has a rule. `composite` adds those that a name passes through."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    started, jobs = time.monotonic(), jobs or min(cores, 16)
    recording = None if options.calls is None else read_recording(Path(options.calls))
    catalogue = load_catalogue(partial(click.echo, err=True))
    catalogue = RecordedCatalogue(recording, catalogue) if recording else catalogue
    # A misspelt name is refused before torch is imported, unless the user's files could define it.
    known = [] if patterns is None or options.imports else _named(catalogue, patterns, composite)
    with LocalExecutor(options, jobs if patterns is None else min(jobs, len(known) or 1), _JOB) as executor:
        registered: Registered = executor.prepare()
        for given in registered.given:
            catalogue.add(given)
        with_rules = [op for op, method in registered.methods.items() if method is not Method.DECOMPOSITION]
        ops = with_rules if patterns is None else _named(catalogue, patterns, composite)
        print_heading(ops, options)
        executor.grow(min(jobs, len(ops)))
        # The quick ones last, so that the jobs finish together.
        in_turn = sorted(ops, key=lambda op: op.endswith("out")) if len(ops) < 16 * jobs else ops
        results: list[OperatorResult] = []
        try:
            for result in executor.run(Task(op, catalogue.source(op), _overloads(op, ops)) for op in in_turn):
                results.append(result)
                print_operator(result, len(results), len(ops))
        finally:
            results.sort(key=lambda result: result.op)
            seconds, complete = time.monotonic() - started, len(results) == len(ops)
            folder.write_document(to_document(results, options, registered.torch, seconds, complete))
    return results


def _named(catalogue: Catalogue, patterns: Sequence[str], composite: bool) -> list[str]:
    if isinstance(catalogue, RecordedCatalogue):
        return catalogue.select(patterns)
    ops = set(select_ops(catalogue, patterns))
    for name in map(normalise, split_patterns(patterns)) if composite else ():
        ops.update(catalogue.names.get(name) or catalogue.names.get(f"nn.functional.{name}", ()))
    # `add` also names the addition of Python numbers.
    return sorted([op for op in ops if catalogue.ops[op]["tensors"]] or ops)


def _overloads(op: str, ops: list[str]) -> tuple[str, ...]:
    return tuple(other for other in ops if other.startswith(op[: op.rindex(".") + 1]))
