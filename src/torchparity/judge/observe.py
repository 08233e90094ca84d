"""Run one call on a target and record all that it did. Runs inside a worker."""

import os
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch

from torchparity.calls import build, elements, torch_internals
from torchparity.calls.call import Call
from torchparity.calls.gradients import as_inputs, by_backward, differentiable, gradients, has_strided_incoming, strided
from torchparity.calls.torch_internals import Interceptor, Operator
from torchparity.judge.call_tensors import CallTensors, CallTensorsWithoutLayouts
from torchparity.judge.observation import Conditions, ErrorKind, Observation, Outcome
from torchparity.reasons import Reason
from torchparity.targets.base import Target

# Kernels that lack a dtype or a feature say so in these ways, not always with NotImplementedError.
_NOT_IMPLEMENTED = re.compile(
    r"not implemented for '|is not currently (implemented|supported) (for|on) the \w+ (device|backend)"
    r"|cannot be called on meta tensors|cannot \w+ a meta tensor"
)
_OUT_OF_MEMORY = re.compile("can't allocate|bad_alloc|MemoryError")
# The modules that every call passes through.
_PLUMBING = ("torchparity.judge", "torchparity.targets", "torch._ops", "torch._prims_common.wrappers")

# Makes one of a program's operator calls.
EachCall = Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]


_device = cache(torch.device)


class _CutOff(Exception):
    """No item of the result is connected to autograd."""


@contextmanager
def _flushing_subnormals() -> Iterator[None]:
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class _OperatorByOperator:
    """Gives each operator of a program to a target that runs only operators. The CPU runs those that it lacks."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.left_to_cpu: dict[str, None] = {}
        self.has_run_any = False

    def __call__(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            if self._target.supports(op):
                result = self._target.run(op, args, kwargs)
                self.has_run_any = True
                return result
        except NotImplementedError:
            pass
        self.left_to_cpu[str(op)] = None
        return op(*args, **kwargs)


class _Run:
    """Runs a call, or a program, on its tensors, and then its backward pass if it has one."""

    left_to_cpu: tuple[str, ...] = ()

    def __init__(self, target: Target, call: Call, tensors: list[torch.Tensor]) -> None:
        self.target, self.call, self.tensors = target, call, tensors

    def __call__(self, each_call: EachCall | None) -> Any:
        call, target = self.call, self.target
        if each_call:
            return self._run_intercepted(Interceptor(each_call))
        if call.callee and not (target._runs_programs or type(target).run is Target.run):
            result = self._run_intercepted(Interceptor(router := _OperatorByOperator(target)))
            if router.left_to_cpu and not router.has_run_any:
                raise NotImplementedError("the target has none of its operators")
            self.left_to_cpu = tuple(router.left_to_cpu)
            return result
        args, kwargs = build.build_arguments(call, self.tensors, _device(target.device))
        result = target.run(call.signature.operator, args, kwargs)
        if not call.grad:
            return result
        inputs = self._differentiated(result)
        if call.callee:
            return result, target._gradients(result, inputs)
        grad = partial(strided, grad=torch_internals.grad) if has_strided_incoming(call) else torch_internals.grad
        return result, gradients(result, inputs, grad)

    def _run_intercepted(self, mode: AbstractContextManager[Any]) -> Any:
        """The mode sees the program's own calls, backward ones included, and none of ours."""

        def backward(outputs: Any, inputs: Any, incoming: Any, materialize_grads: bool) -> Any:
            with mode:
                return by_backward(outputs, inputs, incoming, materialize_grads)

        args, kwargs = build.build_arguments(self.call, self.tensors, torch.device(self.target.device))
        with mode:
            result = self.call.signature.operator(*args, **kwargs)
        return (result, gradients(result, self._differentiated(result), backward)) if self.call.grad else result

    def _differentiated(self, result: Any) -> list[torch.Tensor]:
        items = result if isinstance(result, tuple | list) else [result]
        if not any(getattr(item, "grad_fn", None) for item in items):
            raise _CutOff
        return [tensor for tensor, needs in zip(self.tensors, differentiable(self.call)) if needs]


def observe(target: Target, call: Call, conditions: Conditions, each_call: EachCall | None = None) -> Observation:
    random = "nondeterministic_seeded" in call.signature.tags
    if random:
        # Seeding every device's generator takes much longer.
        seed = torch.default_generator.manual_seed if target.device in ("cpu", "meta") else torch.manual_seed
        seed(conditions.random_seed)
        state = elements.to_bytes(torch.get_rng_state())
    try:
        placed = (CallTensors if target.has_layouts else CallTensorsWithoutLayouts)(target, call, conditions)
    except Exception as error:
        return _without_arguments(error)
    with target.context():
        try:
            placed.place()
        except Exception as error:
            return _without_arguments(error)
        try:
            results: list[Any] = []
            if call.grad or call.callee:
                placed.tensors = as_inputs(call, placed.tensors)
            run = _Run(target, call, placed.tensors)
            result = _flushing_subnormals()(run)(each_call) if conditions.flushes else run(each_call)
            structure = placed.flatten(result, results)
            inputs, stray = placed.inputs_afterwards()
        except _CutOff:
            return Observation(Outcome.RAISED, "the result is cut off from autograd", error_kind=ErrorKind.CUT_OFF)
        except Exception as error:
            return _refusal(error)
    drew_random = random and state != elements.to_bytes(torch.get_rng_state())
    parts = structure, tuple(results), inputs, stray, drew_random
    return Observation(Outcome.RETURNED, "", *parts, left_to_cpu=run.left_to_cpu)


def _refusal(error: Exception) -> Observation:
    message = f"{type(error).__name__}: {str(error).strip()[:400]}"
    unsupported = isinstance(error, NotImplementedError) or _NOT_IMPLEMENTED.search(message)
    kind = ErrorKind.NUMERICAL if isinstance(error, torch.linalg.LinAlgError) else None  # type: ignore[attr-defined]
    kind = ErrorKind.OUT_OF_MEMORY if _OUT_OF_MEMORY.search(message) else kind
    outcome = Outcome.UNSUPPORTED if unsupported else Outcome.RAISED
    return Observation(outcome, message, error_kind=kind, raised_in=_raised_in(error))


def _raised_in(error: Exception) -> str:
    """The innermost function that does more than pass a call on, or raise what it is given."""
    found = ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not frame.f_globals.get("__name__", "").startswith(_PLUMBING) and frame.f_globals is not vars(torch):
            found = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_code.co_name}"
    return found


def _without_arguments(error: Exception) -> Observation:
    return _refusal(error)._replace(outcome=Outcome.UNSUPPORTED, reason=Reason.CANNOT_HOLD_ARGUMENTS)
