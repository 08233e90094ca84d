"""How a run is split into tasks: of operators for `check`, and of programs for `fuzz`. Imports no torch."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torchparity.checks.limits import Limits, ProgramTask
from torchparity.planning.programs.vocabulary import FAVOURITES, other_operators
from torchparity.results import OperatorResult
from torchparity.runs.collector import Collector
from torchparity.runs.configuration import Shard
from torchparity.settings import Effort, Settings
from torchparity.sources.catalogue import Catalogue, GivenSeeds, load_catalogue
from torchparity.sources.patterns import select_ops
from torchparity.sources.recorded_catalogue import RecordedCatalogue
from torchparity.sources.recording import read_recording
from torchparity.targets.interpreter import TargetsTorch

# A task costs two new workers, so a sweep puts several operators in each.
_FEWEST_TASKS = 32
_MOST_OPERATORS = {Effort.QUICK: 48, Effort.NORMAL: 16, Effort.DEEP: 16}
# A task shrinks each fault that it meets, whether or not another has. So those of `fuzz` are few and long.
_FEWEST_PROGRAM_TASKS, _FEWEST_PROGRAMS, _MOST_PROGRAMS = 4, 50, 400
# In a run that the clock ends, each task is told the findings so far.
_PROGRAMS_IF_TIMED = 96


class OperatorTask(NamedTuple):
    # What each operator's cases start from, as JSON.
    sources: dict[str, bytes]
    limits: Limits


class OperatorTasks:
    """The split depends only on what is checked, never on how many jobs there are."""

    unit = "operators"

    def __init__(self, settings: Settings, patterns: list[str], announce: Callable[[str], None]) -> None:
        self._settings, self._patterns = settings, patterns
        recording = None if settings.calls is None else read_recording(Path(settings.calls))
        self._targets_torch = TargetsTorch(settings.target)
        catalogue = load_catalogue(announce)
        self._catalogue: Catalogue = RecordedCatalogue(recording, catalogue) if recording else catalogue
        # The user's imports may give samples of operators that the catalogue lacks.
        self._ops = [] if settings.imports else self._select()
        self.set_apart: dict[str, str] = {}
        #: The operators of each task.
        self.tasks: list[list[str]] = []

    def _select(self) -> list[str]:
        if isinstance(self._catalogue, RecordedCatalogue):
            return self._catalogue.select(self._patterns)
        return select_ops(self._catalogue, self._patterns)

    @property
    def most_at_first(self) -> int:
        """How many jobs are worth starting before `split`."""
        return len(self._ops) or 1

    def _take(self, given: Iterable[GivenSeeds]) -> None:
        for seeds in given:
            self._catalogue.add(seeds)
        self._ops = self._ops or self._select()

    def split(self, given: Iterable[GivenSeeds]) -> None:
        self._take(given)
        is_everything = not (self._patterns or self._settings.calls)
        self.set_apart = self._targets_torch.set_apart(self._ops, everything=is_everything)
        ops, facts = [op for op in self._ops if op not in self.set_apart], self._catalogue.ops
        size = min(max(len(ops) // _FEWEST_TASKS, 1), _MOST_OPERATORS[self._settings.effort])
        if size == 1:  # the quick ones last, so that the jobs finish together
            ops = sorted(ops, key=lambda op: (not facts[op]["tensors"], "out" not in op.rpartition(".")[2]))
        self.tasks = [ops[start : start + size] for start in range(0, len(ops), size)]

    def size(self, shard: Shard) -> int | None:
        """In its `unit`. None if only the time decides."""
        return sum(map(len, shard.share_of(self.tasks).values()))

    def left(
        self, shard: Shard, finished: Iterable[int], limits: Limits, seconds_so_far: float
    ) -> tuple[int, Iterator[Any]]:
        """About how many of the shard's tasks are left to run, and those tasks."""
        self._left = {number: ops for number, ops in shard.share_of(self.tasks).items() if number not in finished}
        limits, source = limits._replace(operators=len(self._ops)), self._catalogue.source
        return len(self._left), (OperatorTask({op: source(op) for op in ops}, limits) for ops in self._left.values())

    def gather(self, answers: Iterable[Any], collector: Collector) -> Iterator[OperatorResult]:
        return collector.gather(answers, self._left)


class ProgramTasks(OperatorTasks):
    unit = "programs"

    def __init__(self, settings: Settings, patterns: list[str], announce: Callable[[str], None]) -> None:
        super().__init__(settings, patterns, announce)
        self._total = settings.programs or math.inf
        most = _PROGRAMS_IF_TIMED if settings.minutes else _MOST_PROGRAMS
        self._each = min(max(math.ceil((settings.programs or 10**9) / _FEWEST_PROGRAM_TASKS), _FEWEST_PROGRAMS), most)
        self._count = math.ceil(self._total / self._each) if settings.programs else None
        self._known: dict[str, bytes] = {}

    @property
    def most_at_first(self) -> int:
        return self._count or _MOST_PROGRAMS

    def split(self, given: Iterable[GivenSeeds]) -> None:
        self._take(given)
        facts = self._catalogue.ops
        required = self._ops if self._patterns or self._settings.calls else []
        usual = [op for op in (*sorted(FAVOURITES), *other_operators(facts)) if op in facts]
        self.set_apart = self._targets_torch.set_apart(required or usual, everything=False)
        apart = self.set_apart | self._targets_torch.set_apart(usual, everything=False)
        self._required = tuple(op for op in required if op not in apart)
        self._usable = [op for op in dict.fromkeys([*usual, *required]) if op not in apart]
        # For the run's configuration. A run that only the time limits has no number of tasks.
        self.tasks = [[*self._required, *self._usable], *[[]] * ((self._count or 1) - 1)]

    def _numbers(self, shard: Shard) -> Iterable[int]:
        return list(shard.share_of(self.tasks)) if self._count else filter(shard.has, itertools.count())

    def _programs(self, number: int) -> range:
        return range(number * self._each, int(min((number + 1) * self._each, self._total)))

    def size(self, shard: Shard) -> int | None:
        return sum(len(self._programs(number)) for number in self._numbers(shard)) if self._count else None

    def left(
        self, shard: Shard, finished: Iterable[int], limits: Limits, seconds_so_far: float
    ) -> tuple[int, Iterator[Any]]:
        minutes, done = self._settings.minutes, set(finished)
        deadline = time.time() + 60 * minutes - seconds_so_far if minutes else math.inf
        sources = {op: self._catalogue.source(op) for op in self._usable}
        numbers = itertools.takewhile(lambda _: time.time() < deadline, self._numbers(shard))
        tasks = (
            ProgramTask(n, self._programs(n), sources, self._required, limits, deadline, tuple(self._known.values()))
            for n in numbers
            if n not in done
        )
        return self.most_at_first - len(done), tasks

    def gather(self, answers: Iterable[Any], collector: Collector) -> Iterator[OperatorResult]:
        """Each answer is a `ProgramAnswer`."""
        for number, results, found in answers:
            self._known |= found
            for result in results:
                collector.add(result)
            collector.checkpoint(number, results)
            yield from results


def tasks_for(settings: Settings, patterns: list[str], announce: Callable[[str], None]) -> OperatorTasks:
    return (ProgramTasks if settings.is_fuzzing else OperatorTasks)(settings, patterns, announce)
