"""The job of `check_function`."""

from collections.abc import Iterator

import torch

from torchparity.calls.call import Call
from torchparity.checks.function_check import check_user_function
from torchparity.results import OperatorResult
from torchparity.settings import Settings
from torchparity.workers.sides import Sides


class FunctionJob:
    def __init__(self, arguments: tuple[Settings, str]) -> None:
        self._settings, definition = arguments
        self._sides = Sides(self._settings, definition=definition)

    def prepare(self) -> str:
        return str(torch.__version__)

    def check(self, examples: list[Call]) -> Iterator[OperatorResult]:
        return check_user_function(examples, self._sides, self._settings)
