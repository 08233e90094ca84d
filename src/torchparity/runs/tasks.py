"""The units of work that an executor hands to jobs. Plain data, without torch."""

from typing import NamedTuple

from torchparity.checks.limits import Limits
from torchparity.results import OperatorResult
from torchparity.sources.catalogue import Catalogue, GivenSeeds
from torchparity.workers.loaded_code import LoadedCode

# A task costs two new workers, so a sweep puts several operators in each.
_FEWEST_TASKS, _MOST_OPERATORS = 32, 16


class Ready(NamedTuple):
    torch: str
    limits: Limits
    # What is wrong with copying to a device and back, if anything is.
    preflight: OperatorResult | None
    # The samples that the user's imports gave.
    given: tuple[GivenSeeds, ...]
    code: LoadedCode


class Task(NamedTuple):
    # What each operator's cases start from, as JSON.
    sources: dict[str, bytes]
    limits: Limits


def split_into_tasks(ops: list[str], catalogue: Catalogue) -> list[list[str]]:
    """The split depends only on the operators, never on how many jobs there are."""
    size = min(max(len(ops) // _FEWEST_TASKS, 1), _MOST_OPERATORS)
    if size == 1:  # the quick ones last, so that the jobs finish together
        ops = sorted(ops, key=lambda op: (not catalogue.ops[op]["tensors"], "out" not in op.rpartition(".")[2]))
    return [ops[start : start + size] for start in range(0, len(ops), size)]


def make_task(ops: list[str], catalogue: Catalogue, limits: Limits) -> Task:
    return Task({op: catalogue.source(op) for op in ops}, limits)
