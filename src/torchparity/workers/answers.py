"""The file through which a worker answers.

Each answer is appended as soon as it is known. So when the worker dies, the count of answers says which case killed it,
and until then nobody has to be woken.
"""

import os
import pickle
import struct
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from torchparity.judge.observation import Observation, Outcome, Snapshot

# The length of an answer's pickle, and whether the answer is an observation.
_HEADER = struct.Struct("<Q?")
_OUTCOMES = {outcome.value: outcome for outcome in Outcome}
_MOST_BYTES_REMEMBERED = 2**14


def append_answer(descriptor: int, answer: Any) -> None:
    if is_observation := type(answer) is Observation:
        # As plain tuples, since naming a class in a pickle costs more than most operators.
        outcome, message, structure, results, inputs, *rest = answer
        items = [tuple(item) if type(item) is Snapshot else item for item in results + inputs]
        answer = (str(outcome), message, structure, len(results), items, rest)
    parts: list[bytes] = []  # large contents arrive here as they are, without a copy
    pickle.dump(answer, SimpleNamespace(write=parts.append), pickle.HIGHEST_PROTOCOL)
    parts[0] = _HEADER.pack(sum(map(len, parts)), is_observation) + parts[0]
    for part in parts:
        written = os.write(descriptor, part)
        while written < len(part):
            written += os.write(descriptor, memoryview(part)[written:])


def take_answers(descriptor: int) -> list[Any]:
    """Those that are whole. Empties the file."""
    content, done = memoryview(bytearray(os.fstat(descriptor).st_size)), 0
    while done < len(content):  # one read gives at most 2 GiB
        done += os.preadv(descriptor, [content[done:]], done)
    os.ftruncate(descriptor, 0)
    answers, end = [], 0
    while (start := end + _HEADER.size) <= done:
        length, is_observation = _HEADER.unpack_from(content, end)
        if (end := start + length) > done:
            break
        if is_observation and length <= _MOST_BYTES_REMEMBERED:
            answers.append(_small_observation(content[start:end].tobytes()))
        else:
            answers.append((_observation if is_observation else pickle.loads)(content[start:end]))
    return answers


def _observation(pickled: bytes | memoryview) -> Observation:
    outcome, message, structure, count, plain, rest = pickle.loads(pickled)
    items = tuple([Snapshot(*item) if type(item) is tuple else item for item in plain])
    return Observation(_OUTCOMES[outcome], message, structure, items[:count], items[count:], *rest)


# A target's answer is mostly the one that the reference has just given.
_small_observation = lru_cache(maxsize=512)(_observation)
