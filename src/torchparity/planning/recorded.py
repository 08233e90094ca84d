"""The cases that a recording gives for one operator: its calls as they were, and seeds to vary."""

import math
from collections import Counter
from collections.abc import Iterator

from torchparity.calls import roles
from torchparity.calls.build import storage_groups
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.planning.derivation import derive, lacks_forward
from torchparity.planning.filling import Unusable, fill
from torchparity.planning.planner import Case
from torchparity.planning.small_versions import small_version
from torchparity.reasons import Reason
from torchparity.sources.recording import Entry
from torchparity.sources.selection import select
from torchparity.variations.preconditions import meets_preconditions
from torchparity.workers.sandbox import Sandbox

# What a forward kernel hands to its backward. Made-up ones contradict the other arguments.
_FROM_FORWARD = frozenset("out output result logsumexp mean rstd save_mean save_invstd total_weight buffer".split())
_BATCH_CASES, _BATCH_ELEMENTS = 64, 2**20
_MOST_SEEDS = 40


def size_in_bytes(call: Call) -> int:
    """Of its tensors, or of the float32 result that it asks for."""
    specs = [spec for _, spec in call.tensors()]
    sizes = [max(spec.storage_size, spec.numel) * DTYPES[spec.dtype].size for spec in specs]
    asked = [4 * math.prod(value) for _, parameter, value in call.named() if roles.is_size_list(parameter, value)]
    return max([sum(max(sizes[position] for position in group) for group in storage_groups(specs)), *asked])


class RecordedCases:
    """The recorded calls of one operator."""

    def __init__(self, entries: list[Entry], dtypes: tuple[str, ...], most_bytes: int) -> None:
        self._dtypes, self._most_bytes = dtypes, most_bytes
        # Why recorded calls were not run, and how many for each reason.
        self.skipped: Counter[str] = Counter()
        self.calls: list[tuple[Call, list[str]]] = []
        for entry in entries:
            try:
                self.calls.append((fill(entry), entry["sites"]))
            except Unusable as reason:
                self.skipped[str(reason)] += 1
        self.calls.sort(key=lambda pair: pair[0].numel)

    def seeds(self, reference: Sandbox) -> list[Call]:
        """Small versions of the recorded calls, to vary."""
        if not self.calls:
            return []
        spread = self.calls[:: -(-len(self.calls) // _MOST_SEEDS)]
        seeds = [
            small for call, _ in spread if not _needs_unknown_values(call) and (small := small_version(call, reference))
        ]
        return select([seed for seed in seeds if not lacks_forward(seed)] or seeds) if seeds else []

    def batches(self, reference: Sandbox) -> Iterator[list[Case]]:
        batch: list[Case] = []
        for recorded, sites in self.calls:
            if self._dtypes and not roles.dtypes_of(recorded).intersection(self._dtypes):
                continue
            try:
                batch.append(self._case(recorded, reference)._replace(sites=tuple(sites)))
            except Unusable as reason:
                self.skipped[str(reason)] += 1
            if len(batch) >= _BATCH_CASES or sum(case.call.numel for case in batch) >= _BATCH_ELEMENTS:
                yield batch
                batch = []
        if batch:
            yield batch

    def _case(self, call: Call, reference: Sandbox) -> Case:
        if max(map(size_in_bytes, (call, call.origin or call))) > self._most_bytes:
            raise Unusable(Reason.RECORDED_TOO_LARGE, str(self._most_bytes >> 30))
        return as_case(call, reference)


def as_case(call: Call, reference: Sandbox) -> Case:
    """Raises Unusable unless the call, with its made-up values, is valid."""
    call = _with_forward_values(call, reference)
    if _needs_unknown_values(call):
        raise Unusable(Reason.FORWARD_UNKNOWN)
    (expected,) = reference.observe([call]) if meets_preconditions(call) else (None,)
    if expected is None or not (expected.returned or expected.fatal):
        raise Unusable(Reason.RECORDED_REFUSED)
    return Case(call, expected)


def _needs_unknown_values(call: Call) -> bool:
    names = {call.parameter(slot).name for slot, _ in call.tensors()}
    is_coupled = names & _FROM_FORWARD or roles.with_role(call, roles.Role.STRUCTURE)
    return call.op.startswith("aten.") and lacks_forward(call) and bool(is_coupled)


def _with_forward_values(call: Call, reference: Sandbox) -> Call:
    """A backward call in its recorded layouts, holding what its forward call really leads to."""
    if call.origin is None:
        return call
    derived = derive(call.op, [call.origin], reference)[0]
    real = dict(derived.tensors()) if derived else {}
    changes = {}
    for slot, tensor in call.tensors():
        if slot not in real or (real[slot].shape, real[slot].dtype) != (tensor.shape, tensor.dtype):
            return call._replace(origin=None)
        if "grad" not in call.parameter(slot).name:
            changes[slot] = real[slot] if tensor.is_expanded else tensor.with_data(real[slot].data)
    return call.replace_all(changes)
