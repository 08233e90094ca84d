"""The listener that `torchparity record` puts in each process of the program."""

import json
from pathlib import Path
from typing import Any

import torch

from torchparity.calls.call import Call
from torchparity.calls.capture import NotPlainData
from torchparity.calls.roles import has_unchecked_preconditions
from torchparity.calls.torch_internals import Operator
from torchparity.live.activation import append_line
from torchparity.live.provenance import Provenance
from torchparity.live.recording.spool import Quota
from torchparity.live.sketches import name_of, outline, sketch, tensors_of


class Recorder:
    def __init__(self, spool: Path, root: str) -> None:
        self._path = spool / "calls"
        self._provenance, self._quota = Provenance(root), Quota()
        self._left_out: set[str] = set()
        append_line(self._path, json.dumps({"torch": str(torch.__version__)}))

    def __call__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = name_of(operator)
        try:  # first, so that a call which kills the program is kept
            if operator.namespace != "profiler":
                self._record(op, args, kwargs)
        except NotPlainData as error:
            self._leave_out(op, f"it takes {error}")
        except Exception as error:  # never the program's problem; its words may hold paths or values
            self._leave_out(op, f"torchparity failed on it with {type(error).__name__}")
        return operator(*args, **kwargs)

    def _record(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        provenance = self._provenance
        provenance.note(op, args, kwargs)
        forward = provenance.forward()
        sites = provenance.sites(provenance.stacks.current(), forward)
        dtypes, structure, numbers = outline(op, args, kwargs)
        if not self._quota.admits((op, sites, dtypes), structure, numbers):
            return
        if any(tensor.is_meta for tensor in tensors_of(op, args, kwargs).values()):
            return  # nothing is computed
        entry = sketch(op, args, kwargs) | {"sites": sites}
        if forward and forward.sketch and has_unchecked_preconditions(Call(op, ())):
            entry["forward"] = forward.sketch
        append_line(self._path, json.dumps(entry, separators=(",", ":")))

    def _leave_out(self, op: str, reason: str) -> None:
        if op not in self._left_out:
            self._left_out.add(op)
            append_line(self._path, json.dumps({"op": op, "left_out": reason}))
