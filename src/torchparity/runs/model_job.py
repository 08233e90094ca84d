"""The job of `check_model`. The model runs only in its workers."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torchparity.calls.call import Call
from torchparity.checks.model_check import ModelCheck, ModelResults
from torchparity.settings import Settings
from torchparity.workers.sides import Sides


class ModelTask(NamedTuple):
    call: Call
    has_grad_mode: bool


class ModelJob:
    def __init__(self, arguments: tuple[Settings, list[str], int]) -> None:
        self._settings, search_path, threads = arguments
        sys.path += [folder for folder in search_path if folder not in sys.path]  # the target may be in one
        self._sides = Sides(self._settings, real_sizes=True, users_threads=threads)

    def prepare(self) -> str:
        return str(torch.__version__)

    def check(self, task: ModelTask) -> Iterator[ModelResults]:
        yield ModelCheck(self._sides, self._settings).run(*task)
