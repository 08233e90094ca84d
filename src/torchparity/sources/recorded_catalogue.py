"""A recording in the place of the catalogue of seeds. Imports no torch."""

import json
from collections.abc import Iterable

from torchparity.calls.operators import family_of
from torchparity.errors import TorchparityError
from torchparity.sources.catalogue import Catalogue, GivenSeeds
from torchparity.sources.patterns import select_ops
from torchparity.sources.recording import Recording


class RecordedCatalogue(Catalogue):
    """An operator's seeds are its recorded calls, together with the usual samples."""

    def __init__(self, recording: Recording, samples: Catalogue) -> None:
        self._recording, self._samples = recording, samples
        self._recorded = {*recording.calls, *recording.left_out}
        self.names, self.unreached = samples.names, {}
        self.ops, self.given = dict(samples.ops), {}
        for op in self._recorded - samples.ops.keys():
            self.ops[op] = {"family": family_of(op), "core": False, "composite": False, "view": False, "tensors": True}
            # The job gets the schema from the user's imports, and never from the file.
            self.given[op] = GivenSeeds(op, "", (), self.ops[op], [])

    def add(self, given: GivenSeeds) -> None:
        self._samples.add(given)

    def select(self, patterns: Iterable[str]) -> list[str]:
        patterns = list(patterns)
        if not (ops := [op for op in select_ops(self, patterns) if op in self._recorded]):
            of_what = f" of {', '.join(patterns)}" if patterns else ""
            raise TorchparityError(f"The recording has no calls{of_what}.")
        return ops

    def source(self, op: str) -> bytes:
        recorded, left_out = self._recording.calls.get(op, []), self._recording.left_out.get(op)
        samples = json.loads(self._samples.seeds(op))
        return json.dumps({"recorded": recorded, "left_out": left_out, "samples": samples}).encode()
