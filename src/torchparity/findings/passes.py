"""Which simplifications apply to a failing call, and in what order.

A backward or `out=` call is simplified through its root, the call that it follows from, so that it stays valid.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.capture import trimmed
from torchparity.findings import simplifications as steps
from torchparity.findings.search import Pass
from torchparity.judge.observation import Observation
from torchparity.planning.derivation import derive, lacks_forward, root_of, transplant
from torchparity.planning.traits import BY_PRODUCTS, RESIZED_OUT, Traits, is_rank, traits_of
from torchparity.targets.compilers.model import graph_key, neutral
from torchparity.workers.sandbox import Sandbox

_MOST_SHORTCUTS, _MOST_STEPS, _CANDIDATES_A_STEP = 6, 24, 48

# The CPU's answer, if the call is one that the failure may shrink to.
Expect = Callable[[Call], Observation | None]


class Passes:
    def __init__(
        self, call: Call, reference: Sandbox, traits: Callable[[], Traits], may_derive: Callable[[], bool]
    ) -> None:
        """`traits` gives those of the smallest failing call so far."""
        self._call, self._reference, self._traits, self._may_derive = call, reference, traits, may_derive
        self._derived: dict[Any, Call | None] = {}

    def in_order(self, dtypes_last: bool = False, with_shapes: bool = True) -> list[Pass]:
        passes: list[Pass] = [steps.placements, steps.layouts, steps.dtypes]
        if not lacks_forward(self._call):
            structural = [steps.list_lengths, *[steps.shapes] * with_shapes, steps.arguments, steps.values]
            passes += [self._refit_outputs, *map(self.through_root, structural)]
        if lacks_forward(self._call) or self._call.origin:
            passes.append(steps.incoming_gradients)
        return sorted(passes, key=lambda simplify: dtypes_last and simplify is steps.dtypes)

    def through_root(self, simplify: Pass) -> Pass:
        def candidates(call: Call) -> Iterator[Call]:
            root = root_of(call)
            if root is call:
                yield from simplify(call)
                return
            for simpler in simplify(root):
                if (derived := self._derive(simpler)) is not None:
                    is_resized = RESIZED_OUT in self._traits()
                    if is_resized:
                        yield _with_flat_outputs(transplant(call, derived, keep_out_shapes=False))
                    yield transplant(call, derived, keep_out_shapes=is_resized)
            if simplify is steps.shapes and call.origin is None:
                yield from simplify(call)  # the functional form may refuse what the `out=` form takes

        return candidates

    def shortcuts(self, call: Call, expected: Observation, expect: Expect) -> Iterator[Call]:
        """Guesses at where shrinking will end, found on the CPU alone. Most failures need one special trait or none."""
        traits, structural = self._traits().keys(), traits_of(neutral(call), expected).keys()
        of_values = traits - structural - BY_PRODUCTS
        others = sorted(name for name in (traits & structural) - BY_PRODUCTS if name == "rank 2" or not is_rank(name))
        for keep in (of_values, *(of_values | {name} for name in others[:_MOST_SHORTCUTS])):
            yield self._keeping_only(keep, call, expect)

    def _keeping_only(self, keep: set[str], call: Call, expect: Expect) -> Call:
        traits, seen = self._traits().keys(), {graph_key(call)}
        # Each with whether to take its steps even if they remove no trait.
        passes: list[tuple[Pass, bool]] = [(steps.layouts, False), (steps.dtypes, False)]
        if not lacks_forward(call):
            structural = [(steps.arguments, False), (steps.list_lengths, True), (steps.shapes, True)]
            passes += [(self.through_root(simplify), always) for simplify, always in structural]
        for simplify, always in passes:
            for _ in range(_MOST_STEPS):
                for step in map(trimmed, itertools.islice(simplify(call), _CANDIDATES_A_STEP)):
                    if (key := graph_key(step)) in seen or not (expected := expect(step)):
                        continue
                    left = traits_of(step, expected).keys()
                    if keep <= left and (always or traits - left - BY_PRODUCTS):
                        call, traits = step, left
                        seen.add(key)
                        break
                else:
                    break
        return call

    def _derive(self, root: Call) -> Call | None:
        if (key := root.key()) not in self._derived:
            self._derived[key] = derive(self._call.op, [root], self._reference)[0] if self._may_derive() else None
        return self._derived[key]

    def _refit_outputs(self, call: Call) -> Iterator[Call]:
        if RESIZED_OUT in self._traits():
            if derived := self._derive(root_of(call)):
                yield transplant(call, derived, keep_out_shapes=False)
            outs = roles.with_role(call, roles.Role.OUT)
            yield call.replace_all({slot: out.plain().with_shape((0,)) for slot, out in outs})


def _with_flat_outputs(call: Call) -> Call:
    outs = roles.with_role(call, roles.Role.OUT)
    return call.replace_all({slot: out.with_shape((out.numel,)) for slot, out in outs})
