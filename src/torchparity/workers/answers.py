"""The file through which a worker answers.

Each answer is appended as soon as it is known. So when the worker dies, the count of answers says which case killed it,
and until then nobody has to be woken.
"""

import os
import pickle
from types import SimpleNamespace
from typing import Any

from torchparity.judge.observation import Observation, Outcome, Snapshot

_LENGTH_SIZE = 8
_OUTCOMES = {outcome.value: outcome for outcome in Outcome}


def append_answer(descriptor: int, answer: Any) -> None:
    if type(answer) is Observation:  # as plain tuples, since naming a class in a pickle costs more than most operators
        results, inputs = ([tuple(x) if type(x) is Snapshot else x for x in items] for items in answer[3:5])
        answer = (str(answer.outcome), answer.message, answer.structure, results, inputs, *answer[5:])
    parts: list[bytes] = []  # large contents arrive here as they are, without a copy
    pickle.dump(answer, SimpleNamespace(write=parts.append), pickle.HIGHEST_PROTOCOL)
    parts[0] = sum(map(len, parts)).to_bytes(_LENGTH_SIZE, "little") + parts[0]
    for part in parts:
        pending = memoryview(part)
        while pending:
            pending = pending[os.write(descriptor, pending) :]


def take_answers(descriptor: int) -> list[Any]:
    """Those that are whole. Empties the file."""
    content, done = memoryview(bytearray(os.fstat(descriptor).st_size)), 0
    while done < len(content):  # one read gives at most 2 GiB
        done += os.preadv(descriptor, [content[done:]], done)
    os.ftruncate(descriptor, 0)
    answers = []
    while len(content) >= _LENGTH_SIZE:
        end = _LENGTH_SIZE + int.from_bytes(content[:_LENGTH_SIZE], "little")
        if end > len(content):
            break
        answer = pickle.loads(content[_LENGTH_SIZE:end])
        answers.append(_observation(answer) if type(answer) is tuple else answer)
        content = content[end:]
    return answers


def _observation(fields: tuple[Any, ...]) -> Observation:
    results, inputs = (tuple([Snapshot._make(x) if type(x) is tuple else x for x in items]) for items in fields[3:5])
    return Observation._make((_OUTCOMES[fields[0]], fields[1], fields[2], results, inputs, *fields[5:]))
