"""The greedy search behind shrinking. It knows nothing of failures, only whether a candidate is accepted."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from torchparity.calls.call import Call
from torchparity.calls.capture import trimmed

# Yields simpler versions of a call, the boldest first.
Pass = Callable[[Call], Iterator[Call]]
# Takes a candidate, and those that would be offered next if it is refused. Trying them together may be cheaper.
Accept = Callable[[Call, Iterator[Call]], bool]

_LOOKAHEAD = 24


def minimize(call: Call, passes: Sequence[Pass], accept: Accept, once: bool = False) -> Call:
    """Take the first accepted candidate of each pass for as long as there is one, and go round until none has any.

    With `once`, each pass gets one step. No call is offered twice.
    """
    offered = {call.key()}

    def step(number: int) -> Call | None:
        candidates = map(trimmed, passes[number](call))
        while (candidate := next(candidates, None)) is not None:
            if (key := candidate.key()) in offered:
                continue
            offered.add(key)
            candidates, rest = itertools.tee(candidates)  # type: ignore[assignment]
            later = (map(trimmed, simplify(call)) for simplify in (*passes[number + 1 :], *passes[:number]))
            streams = itertools.chain([rest], () if once else later)
            if accept(candidate, (other for stream in streams for other in itertools.islice(stream, _LOOKAHEAD))):
                return candidate
        return None

    improved = True
    while improved:
        improved = False
        for number in range(len(passes)):
            while (simpler := step(number)) is not None:
                call, improved = simpler, not once
                if once:
                    break
    return call
