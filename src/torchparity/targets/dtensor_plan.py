"""One rank of a user's model under the user's own plan, which `parallelize(model, mesh)` applies."""

from collections.abc import Callable
from typing import Any

import torch

from torchparity.calls.gradients import gradients
from torchparity.calls.torch_internals import Operator
from torchparity.calls.user_model import UserModel
from torchparity.targets.base import Target
from torchparity.targets.dtensor import whole
from torchparity.targets.dtensor_steps import CallLog, Comparer


def _state(model: Any) -> dict[str, torch.Tensor]:
    if not isinstance(model, torch.nn.Module):
        return {}
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


class PlannedRank(Target):
    """A plan replaces parameters and buffers. They are found again by name, and gathered."""

    _runs_programs = True

    def __init__(self, model: UserModel, mesh: Any, await_others: Callable[[], None]) -> None:
        self._user_model, self._mesh, self._await_others = model, mesh, await_others
        self.claims: list[tuple[torch.Size, torch.dtype]] = []
        # By the id of each of the call's tensors: the names that it goes by in the model.
        self._names: dict[int, list[str]] = {}
        self._copies: dict[int, torch.Tensor] = {}
        self._model: Any = None

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        user_model = self._user_model
        assert user_model.plan is not None
        # Copies, since a plan may rearrange a weight in place.
        tensors = [
            x if about.is_argument else user_model.as_input(number, x.detach().clone(), x.requires_grad)
            for number, (x, about) in enumerate(zip(args, user_model.tensors))
        ]
        self._copies = {id(x): copy for x, copy in zip(args, tensors)}
        self._model = model = user_model.load(user_model.model, tensors)
        state = _state(model)
        self._names = {id(x): [name for name in state if state[name] is copy] for x, copy in zip(args, tensors)}
        returned = user_model.load(user_model.plan, tensors)(model, self._mesh)
        parallel = returned if callable(returned) else model
        if user_model.locates:
            return self._first_astray(parallel, tensors, [x.clone() for x in args])
        outputs = user_model.run(parallel, tensors)
        self._await_others()
        for number in sorted(user_model.written):
            after = whole(self._successors(args[number])[0]).detach()
            args[number].detach().copy_(after)
        return [whole(output) for output in outputs.values()]

    def _first_astray(self, parallel: Any, tensors: list[torch.Tensor], copies: list[torch.Tensor]) -> list[str]:
        """The function's name and its source lines, or nothing."""
        user_model, comparer = self._user_model, Comparer(self._mesh.get_rank(), self._mesh.size())
        plain = user_model.load(user_model.model, copies)
        for model, inputs, listener in ((plain, copies, comparer.remember), (parallel, tensors, comparer.compare)):
            with CallLog(user_model.folder, listener):
                user_model.run(model, inputs)
        self._await_others()
        name, sites, _ = comparer.first_astray or ("", (), 0)
        return [name, *sites] if name else []

    def _successors(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """What stands in the parallel model for one of the call's tensors. A plan may untie a tied weight."""
        state = _state(self._model)
        found = {id(state[name]): state[name] for name in self._names[id(tensor)] if name in state}
        return list(found.values()) or [self._copies[id(tensor)]]

    def _gradients(self, result: Any, inputs: list[torch.Tensor]) -> Any:
        def backward(outputs: Any, inputs: Any, incoming: Any, materialize_grads: bool) -> Any:
            torch.autograd.backward(outputs, incoming)
            return tuple(map(self._gradient_of, inputs))

        return gradients(result, inputs, backward)

    def _gradient_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """None if the plan gave the weight other contents or another name, so that no gradient corresponds to it."""
        successors, names = self._successors(tensor), self._names[id(tensor)]
        is_renamed = bool(names) and _state(self._model).keys().isdisjoint(names)
        gathered = [whole(successor).detach() for successor in successors]
        is_kept = all(x.shape == tensor.shape and torch.allclose(x.to(tensor), tensor, 0, 0, True) for x in gathered)
        if is_renamed or not is_kept:
            return None
        parts = (whole(successor.grad) for successor in successors if successor.grad is not None)
        return sum(parts, torch.zeros_like(tensor))
