"""The worker's side: it compiles one step at a time, so that the count of answers says which stage died."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from torchparity.calls.call import Call
from torchparity.calls.torch_internals import Operator
from torchparity.errors import TorchparityError
from torchparity.judge.observation import Conditions, Observation, Outcome
from torchparity.judge.observe import observe
from torchparity.targets.base import Target
from torchparity.targets.compilers import diagnostics, internals, merging, requirements
from torchparity.targets.compilers.base import Compiler, Listing
from torchparity.targets.compilers.facts import CompilerFacts, Mode
from torchparity.targets.compilers.merging import Function
from torchparity.targets.compilers.model import Model
from torchparity.workers import process
from torchparity.workers.runner import Runner
from torchparity.workers.scratch import Scratch

_OTHER_SIZES = "the graph is not valid at these sizes"
_MOST_HANGS_IN_A_PACK = 3
KEPT_HANGING = Observation(Outcome.UNSUPPORTED, "the cases before it kept hanging")


class Step(NamedTuple):
    """A method of the workshop. Its answer is a `Reply` if it raises."""

    name: str
    arguments: tuple[Any, ...] = ()


class Reply(NamedTuple):
    """A bare Observation in its place comes from the sandbox, and means that the worker was lost."""

    observation: Observation
    # The members of a pack that the error names.
    culprits: tuple[int, ...] = ()
    # After a device-side assert, every later call fails too.
    spoils_worker: bool = False


class _Piece:
    """One graph on its way through the stages. `product` is that of the last one."""

    def __init__(self, model: Model, product: Any) -> None:
        self.model, self.product = model, product
        self.constants: list[Any] = []
        self.holds_for: Callable[[list[Any]], bool] = lambda inputs: True


class _Compiled(Target):
    """A finished piece in the place of the operator."""

    def __init__(self, compiler: Compiler, piece: _Piece) -> None:
        self._compiler, self._piece, self.device = compiler, piece, compiler.device
        self.failure: Observation | None = None

    def place(self, storage: torch.Tensor) -> torch.Tensor:
        return self._compiler.place(storage)

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        piece = self._piece
        inputs = piece.model.inputs_among(args, kwargs)
        if not piece.holds_for(inputs):
            self.failure = Observation(Outcome.UNSUPPORTED, _OTHER_SIZES)
            return None
        function: Function = piece.product
        try:
            return piece.model.invoke(lambda *xs: function(*xs, *piece.constants), inputs, self._compiler._has_numbers)
        except Exception as error:
            self.failure = _failure(error, self._compiler).observation
            return None


def _failure(error: Exception, compiler: Compiler) -> Reply:
    stderr = internals.stderr_so_far()
    line = diagnostics.summary(error, stderr)
    is_clean = diagnostics.lacks_a_lowering(error, line, compiler.no_lowering)
    observation = Observation(Outcome.UNSUPPORTED if is_clean else Outcome.RAISED, line)
    return Reply(observation, tuple(merging.members_named(f"{stderr}\n{error}")))


class Workshop:
    """Graphs go by numbers that the lane gives them."""

    def __init__(self, compiler: Compiler, scratch: Scratch) -> None:
        self.compiler, self._scratch = compiler, scratch
        self._pieces: dict[int, _Piece] = {}
        self._runner = Runner(self._observe)
        self._hangs = 0
        self._scope: dict[str, Any] = {}

    def begin(self, memory: int | None) -> None:
        self._scratch.empty()  # of what earlier workers wrote
        self.compiler._keep_files_in(str(self._scratch.path))
        if memory:
            process.limit_memory(memory)

    def export(self, number: int, example: Call, mode: Mode) -> None:
        model = self._model(example)
        inputs = model.inputs(self.compiler.place)
        graph, constants = self.compiler._trace(model.module(), inputs, mode is Mode.SYMBOLIC)
        piece = self._pieces[number] = _Piece(model, graph)
        piece.constants = constants
        if mode is Mode.SYMBOLIC:
            piece.holds_for = internals.guards_of(graph.module, len(inputs))

    def lower(self, number: int) -> None:
        if piece := self._pieces.pop(number, None):
            piece.product = self.compiler._lower(piece.product)
            self._pieces[number] = piece

    def link(self, numbers: list[int]) -> float:
        """Returns how many simple graphs these were worth."""
        self._runner.stop()
        self._hangs = 0
        pieces = [self._pieces[number] for number in numbers]
        heft = sum(self.compiler._heft(piece.product) for piece in pieces)
        for piece, function in zip(pieces, self.compiler._link([piece.product for piece in pieces])):
            piece.product = function
        return float(heft)

    def run(self, number: int, call: Call, conditions: Conditions, timeout: float, afresh: bool) -> Reply:
        if afresh:
            self._runner.stop()
        if self.compiler.device != "cpu":  # an open device doesn't survive a fork
            observation = self._observe(number, call, conditions)
            return Reply(observation, spoils_worker=not observation.returned and not self._device_works())
        if self._hangs >= _MOST_HANGS_IN_A_PACK and not afresh:
            return Reply(KEPT_HANGING)
        observation = self._runner.ask(timeout, number, call, conditions)
        self._hangs += observation.outcome is Outcome.HUNG
        return Reply(observation)

    def export_publicly(self, number: int, example: Call, mode: Mode) -> None:
        self._pieces.pop(number, None)
        model, route = self._model(example), self.compiler._route(mode)
        self._scope = self.compiler._enter_route(route, model.module(), model.inputs(self.compiler.place))
        self._scope["program"] = eval(route.export, self._scope)
        self._pieces[number] = _Piece(model, route.compile)

    def compile_publicly(self, number: int) -> None:
        if piece := self._pieces.pop(number, None):
            piece.product = eval(piece.product, self._scope)
            self._pieces[number] = piece

    def run_here(self, number: int, call: Call, conditions: Conditions) -> Reply | None:
        return Reply(self._observe(number, call, conditions)) if number in self._pieces else None

    def listing(self, example: Call, mode: Mode, lowered: bool) -> Listing:
        self.export(-1, example, mode)
        return self.compiler._listing(self._pieces.pop(-1).product, lowered)

    def _device_works(self) -> bool:
        with suppress(Exception):
            return bool(self.compiler.place(torch.ones(1)).cpu())
        return False

    def _model(self, example: Call) -> Model:
        return Model(example, not self.compiler._has_layouts, self.compiler.device)

    def _observe(self, number: int, call: Call, conditions: Conditions) -> Observation:
        target = _Compiled(self.compiler, self._pieces[number])
        process.fill_fresh_memory(conditions.garbage)
        observation = observe(target, call, conditions)
        return target.failure or observation


# A worker has one target.
_opened: list[Workshop] = []


def open_workshop(target: Target, name: str, setup: tuple[str, ...]) -> CompilerFacts:
    assert isinstance(target, Compiler)
    internals.keep_quiet()
    try:
        target._warm_up()
    except Exception as error:
        cause = diagnostics.summary(error, "")
        remedy = " Check that the C++ compiler works, or name another in CXX." * name.startswith("inductor")
        raise TorchparityError(f"The target {name} cannot compile even x + 1: {cause}.{remedy}") from error
    _opened[:] = [Workshop(target, Scratch())]
    return target._facts(requirements.versions(name.partition(":")[0]), setup)


def take_step(step: Step) -> Any:
    (workshop,) = _opened
    process.fill_fresh_memory(0)  # a script's compiler would not find this pattern in its memory either
    with suppress(OSError):
        os.ftruncate(2, 0)
    try:
        return getattr(workshop, step.name)(*step.arguments)
    except Exception as error:
        return _failure(error, workshop.compiler)
