"""A whole run of the validator. Imports no torch."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torchparity.reports.folder import OutputFolder
from torchparity.runs.executor import LocalExecutor
from torchparity.sharding.report import Printer
from torchparity.sharding.results import Options, Registered, Results, Task, to_document
from torchparity.sources.catalogue import Catalogue, load_catalogue
from torchparity.sources.patterns import normalise, select_ops, split_patterns
from torchparity.sources.recorded_catalogue import RecordedCatalogue
from torchparity.sources.recording import read_recording

_LANE = "torchparity.sharding.entry"


class Selection(NamedTuple):
    patterns: Sequence[str]
    all_registered: bool
    # Also the operators that a name only passes through.
    composite: bool


def read_registry(options: Options) -> Registered:
    with LocalExecutor(options, 1, _LANE) as executor:
        registered: Registered = executor.prepare()
        return registered


def run_sharding(
    options: Options, selection: Selection, jobs: int | None, folder: OutputFolder, printer: Printer
) -> Results:
    started = time.monotonic()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    jobs = jobs or min(cores, 16)
    recording = None if options.calls is None else read_recording(Path(options.calls))
    catalogue = load_catalogue(printer.note)
    catalogue = RecordedCatalogue(recording, catalogue) if recording else catalogue
    # A misspelt name is refused before torch is imported, unless the user's files could define it.
    known = [] if selection.all_registered or options.imports else _named(catalogue, selection)
    with LocalExecutor(options, jobs if selection.all_registered else min(jobs, len(known) or 1), _LANE) as executor:
        registered: Registered = executor.prepare()
        for given in registered.given:
            catalogue.add(given)
        ops = _with_rules(registered) if selection.all_registered else _named(catalogue, selection)
        results = Results(options, registered.torch)
        printer.start(ops, options)
        executor.grow(min(jobs, len(ops)))
        # The quick ones last, so that the lanes finish together.
        in_turn = sorted(ops, key=lambda op: op.endswith("out")) if len(ops) < 16 * jobs else ops
        try:
            for result in executor.run(_task(op, ops, catalogue, options) for op in in_turn):
                results.ops.append(result)
                printer.advance(result)
            results.complete = True
        finally:
            results.seconds = time.monotonic() - started
            results.ops.sort(key=lambda result: result.op)
            folder.write_document(to_document(results))
    return results


def _named(catalogue: Catalogue, selection: Selection) -> list[str]:
    if isinstance(catalogue, RecordedCatalogue):
        return catalogue.select(selection.patterns)
    ops = set(select_ops(catalogue, selection.patterns))
    if selection.composite:
        for name in map(normalise, split_patterns(selection.patterns)):
            ops.update(catalogue.names.get(name) or catalogue.names.get(f"nn.functional.{name}", ()))
    # `add` also names the addition of Python numbers.
    return sorted([op for op in ops if catalogue.ops[op]["tensors"]] or ops)


def _with_rules(registered: Registered) -> list[str]:
    return sorted(op for method, ops in registered.by_method.items() if method != "decomposition" for op in ops)


def _task(op: str, ops: list[str], catalogue: Catalogue, options: Options) -> Task:
    beside = tuple(other for other in ops if other.startswith(op[: op.rindex(".") + 1]))
    if isinstance(catalogue, RecordedCatalogue):
        return Task(op, None, None, beside)
    return Task(op, catalogue.seeds(op), None if op.startswith("aten.") else catalogue.given.get(op), beside)
