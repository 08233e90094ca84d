"""Compiles and runs graphs in a worker process. It answers after each stage, so that a crash names its stage."""

import errno
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchparity.calls.call import Call
from torchparity.calls.torch_internals import Operator
from torchparity.calls.user_model import UserModel
from torchparity.errors import TorchparityError
from torchparity.files import temporary_folder_error, writing_temporary_files
from torchparity.judge.observation import USUAL, Conditions, Observation, Outcome
from torchparity.judge.observe import observe
from torchparity.reasons import Reason
from torchparity.targets.base import Target
from torchparity.targets.compilers import diagnostics, internals, merging
from torchparity.targets.compilers.base import Compiler, Listing, TracingOnly
from torchparity.targets.compilers.facts import Stage
from torchparity.targets.compilers.merging import Function
from torchparity.targets.compilers.model import Model, mode_of, model_for
from torchparity.workers import devices, process
from torchparity.workers.forked_runner import ForkedRunner

# Workers are killed and cannot tidy up. This waits until the last of them has closed the pipe.
_CLEANER = 'read -r _; rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }'
_LEAST_FREE_BYTES = 8 << 20
_MOST_HANGS_IN_A_PACK = 3
KEPT_HANGING = Observation(Outcome.NOT_RUN, reason=Reason.KEPT_HANGING)


class Scratch:
    def __init__(self) -> None:
        with writing_temporary_files():
            self.path = Path(tempfile.mkdtemp(prefix="torchparity-"))
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANER, "cleaner", str(self.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def empty(self) -> None:
        for entry in self.path.iterdir():
            with suppress(OSError):
                remove = shutil.rmtree if entry.is_dir() else Path.unlink
                remove(entry)


class Step(NamedTuple):
    """A call of a method of `CompileWorker`. Its answer is a `Reply` if it raises."""

    name: str
    arguments: tuple[Any, ...] = ()


class Reply(NamedTuple):
    """A bare Observation in its place comes from the sandbox, and means that the worker was lost."""

    observation: Observation
    # The members of a pack that the error names.
    culprits: tuple[int, ...] = ()
    # After a device-side assert, every later call fails too.
    spoils_worker: bool = False


class _Unit:
    """One graph on its way through the stages. `product` is that of the last one."""

    def __init__(self, model: Model, product: Any) -> None:
        self.model, self.product = model, product
        self.constants: list[Any] = []
        self.holds_for: Callable[[list[Any]], bool] = lambda inputs: True


class _Compiled(Target):
    """A finished unit in the place of the operator."""

    _runs_programs = True

    def __init__(self, compiler: Compiler, unit: _Unit) -> None:
        self._compiler, self._unit, self.device = compiler, unit, compiler.device
        self.failure: Observation | None = None

    def place(self, storage: torch.Tensor) -> torch.Tensor:
        return self._compiler.place(storage)

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        unit = self._unit
        inputs = unit.model.inputs_among(args, kwargs)
        if not unit.holds_for(inputs):
            self.failure = Observation(Outcome.UNSUPPORTED, reason=Reason.INVALID_AT_THESE_SIZES)
            return None
        function: Function = unit.product
        try:
            return unit.model.invoke(lambda *xs: function(*xs, *unit.constants), inputs, self._compiler._has_numbers)
        except Exception as error:
            self.failure = _failure(error, self._compiler).observation
            return None


class _WholeModel(Target):
    """Compiles a user's model when it is called."""

    _runs_programs = True

    def __init__(self, compiler: Compiler, dynamic: bool) -> None:
        self._compiler, self._dynamic, self.device = compiler, dynamic, compiler.device
        self.failure: Observation | None = None

    def place(self, storage: torch.Tensor) -> torch.Tensor:
        return self._compiler.place(storage)

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._compiler._run_model(op, list(args), self._dynamic)
        except Exception as error:
            self.failure = _failure(error, self._compiler).observation
            raise


def _failure(error: Exception, compiler: Compiler) -> Reply:
    stderr = internals.stderr_so_far()
    line = diagnostics.summary(error, stderr, compiler.reason_on_stderr)
    log = "\n".join(match[0][:400] for match in diagnostics.printed_reasons(stderr, compiler.reason_on_stderr))
    is_clean = diagnostics.lacks_a_lowering(error, f"{line}\n{log}", compiler.no_lowering)
    stage = Stage.LOWERING if internals.is_backend_failure(error) else None
    observation = Observation(Outcome.UNSUPPORTED if is_clean else Outcome.RAISED, line, log=log, stage=stage)
    return Reply(observation, tuple(merging.members_named(f"{stderr}\n{error}")))


class CompileWorker:
    """Each public method is one step. Graphs go by the numbers that `CompilerBackend` gives them."""

    def __init__(self, compiler: Compiler, scratch: Scratch) -> None:
        self.compiler, self.scratch = compiler, scratch
        self._units: dict[int, _Unit] = {}
        self._runner = ForkedRunner(self._observe)
        self._hangs = 0
        self._scope: dict[str, Any] = {}

    def begin(self, memory: int | None) -> None:
        self.scratch.empty()  # of what earlier workers wrote
        self.compiler._keep_files_in(str(self.scratch.path))
        if memory:
            process.limit_memory(memory)

    def export(self, number: int, example: Call) -> None:
        model = self._model(example)
        inputs = model.inputs(self.compiler.place)
        graph, constants = self.compiler._trace(model.module(), inputs, example.dynamic)
        unit = self._units[number] = _Unit(model, graph)
        unit.constants = constants
        if example.dynamic:
            unit.holds_for = internals.guards_of(graph.module, len(inputs))

    def lower(self, number: int) -> None:
        if unit := self._units.pop(number, None):
            unit.product = self.compiler._lower(unit.product)
            self._units[number] = unit

    def link(self, numbers: list[int]) -> float:
        """Returns how many simple graphs these were worth."""
        self._runner.stop()
        self._hangs = 0
        units = [self._units[number] for number in numbers]
        cost = sum(self.compiler._link_cost(unit.product) for unit in units)
        for unit, function in zip(units, self.compiler._link([unit.product for unit in units])):
            unit.product = function
        return float(cost)

    def run(self, number: int, call: Call, conditions: Conditions, timeout: float, afresh: bool) -> Reply:
        if afresh:  # in a fork that has run nothing else
            self._runner.stop()
        if self.compiler.device != "cpu":  # an open device doesn't survive a fork
            return self._ran_here(self._observe(number, call, conditions))
        if self._hangs >= _MOST_HANGS_IN_A_PACK and not afresh:
            return Reply(KEPT_HANGING)
        observation = self._runner.ask(timeout, number, call, conditions)
        self._hangs += observation.outcome is Outcome.HUNG
        return Reply(observation)

    def export_publicly(self, number: int, example: Call) -> None:
        self._units.pop(number, None)
        model, route = self._model(example), self.compiler._route(mode_of(example))
        self._scope = self.compiler._enter_route(route, model.module(), model.inputs(self.compiler.place))
        self._scope["program"] = eval(route.export, self._scope)
        self._units[number] = _Unit(model, route.compile)

    def compile_publicly(self, number: int) -> None:
        if unit := self._units.pop(number, None):
            unit.product = eval(unit.product, self._scope)
            self._units[number] = unit

    def run_here(self, number: int, call: Call, conditions: Conditions) -> Reply | None:
        return self._ran_here(self._observe(number, call, conditions)) if number in self._units else None

    def run_model(self, call: Call, conditions: Conditions) -> Reply:
        target = _WholeModel(self.compiler, call.dynamic)
        observation = observe(target, call, conditions)
        return self._ran_here(target.failure or observation)

    def run_uncompiled(self, call: Call) -> Reply:
        self.compiler._stop_tracing()
        worker = CompileWorker(TracingOnly(), self.scratch)
        if isinstance(call.callee, UserModel):
            return worker.run_model(call, USUAL)
        worker.export_publicly(0, call)
        worker.compile_publicly(0)
        return Reply(worker._observe(0, call, USUAL))

    def listing(self, example: Call, lowered: bool) -> Listing:
        self.export(-1, example)
        return self.compiler._listing(self._units.pop(-1).product, lowered)

    def _ran_here(self, observation: Observation) -> Reply:
        last = devices.last_answer(self.compiler, observation)
        return Reply(last or observation, spoils_worker=last is not None)

    def _model(self, example: Call) -> Model:
        return model_for(example, not self.compiler.has_layouts, self.compiler.device)

    def _observe(self, number: int, call: Call, conditions: Conditions) -> Observation:
        target = _Compiled(self.compiler, self._units[number])
        process.fill_fresh_memory(conditions.garbage)
        observation = observe(target, call, conditions)
        return target.failure or observation


# The one of this process.
_worker: CompileWorker | None = None


def start(target: Target, name: str) -> None:
    """Load all that compiling needs, before workers are forked from this process."""
    global _worker
    assert isinstance(target, Compiler)
    internals.keep_quiet()
    scratch = Scratch()
    try:
        target._warm_up()
    except Exception as error:
        _require_room(scratch)
        cause = diagnostics.summary(error, "")
        remedy = (
            " Check that the C++ compiler works, or name another in CXX."
            if name in ("inductor", "inductor:cpu")
            else ""
        )
        raise TorchparityError(f"The target {name} cannot compile even x + 1: {cause}.{remedy}") from error
    _worker = CompileWorker(target, scratch)


def take_step(step: Step) -> Any:
    assert _worker is not None
    process.fill_fresh_memory(0)  # a script's compiler would not find this pattern in its memory either
    with suppress(OSError):
        os.ftruncate(2, 0)
    try:
        return getattr(_worker, step.name)(*step.arguments)
    except Exception as error:
        _require_room(_worker.scratch)
        return _failure(error, _worker.compiler)


def _require_room(scratch: Scratch) -> None:
    """A compiler that cannot write its files fails in many ways, and none is its fault."""
    if shutil.disk_usage(scratch.path).free < _LEAST_FREE_BYTES:
        raise temporary_folder_error(os.strerror(errno.ENOSPC))
