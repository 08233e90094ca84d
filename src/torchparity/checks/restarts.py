"""A budget for device-side asserts. A GPU refuses a bad index with one, and each costs a new process."""

from collections import Counter

from torchparity.findings.oracle import Trial
from torchparity.judge.observation import ErrorKind, Observation
from torchparity.judge.refusals import error_pattern
from torchparity.settings import Effort

# What a run's operators share. Each gets at least one.
_FOR_A_RUN = {Effort.QUICK: 4, Effort.NORMAL: 16, Effort.DEEP: 64}
# Invalid calls of so many sorts get that share each.
_SORTS = 2


class Restarts:
    """For one operator. Invalid calls are of one sort if the CPU refuses them in the same words."""

    def __init__(self, effort: Effort, operators: int) -> None:
        self._share = max(_FOR_A_RUN[effort] // operators, 1)
        self._spent: Counter[str] = Counter()

    def add(self, trial: Trial) -> None:
        if trial.actual.error_kind is ErrorKind.DEVICE_ASSERT and not trial.expected.returned:
            self._spent[error_pattern(trial.expected.message)] += 1

    def allows(self, expected: Observation) -> bool:
        if not self._spent or expected.returned:
            return True
        return self._spent[error_pattern(expected.message)] < self._share and self._spent.total() < _SORTS * self._share
