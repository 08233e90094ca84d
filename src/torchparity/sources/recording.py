"""A recording on disk: JSON, a line for the header and one for each call. Imports no torch."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from torchparity.errors import TorchparityError
from torchparity.files import write_atomically

FORMAT = 1
MOST_BYTES = 64 << 20
MOST_SITES = 12
_MAGIC = b'{"torchparity":"calls"'
_OPERATOR_NAME = re.compile(r"[A-Za-z_]\w*\.[A-Za-z_]\w*\.[A-Za-z_]\w*", re.ASCII)

# A sketch, with "sites" and, for a backward call, the sketch of its "forward".
Entry = dict[str, Any]


class Recording(NamedTuple):
    torch: str
    calls: dict[str, list[Entry]]
    # The operators with calls that could not be recorded, and why.
    left_out: dict[str, str]

    @property
    def size(self) -> int:
        return sum(map(len, self.calls.values()))


def _line(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def write_recording(path: Path, recording: Recording) -> int:
    """Returns how many calls had no room. Operators take turns at the room that there is."""
    turns = sorted((turn, op) for op, entries in recording.calls.items() for turn in range(len(entries)))
    room, kept = MOST_BYTES - (1 << 20), []
    for turn, op in turns:
        if len(line := _line(recording.calls[op][turn])) <= room:
            room -= len(line)
            kept.append((op, turn, line))
    header = {"torchparity": "calls", "format": FORMAT, "torch": recording.torch, "calls": len(kept)}
    content = b"".join([_line(header | {"left_out": recording.left_out}), *(line for _, _, line in sorted(kept))])
    write_atomically(path, content)
    return len(turns) - len(kept)


def is_recording(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(200).replace(b" ", b"").startswith(_MAGIC)


def read_recording(path: Path) -> Recording:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise TorchparityError(f"Cannot read the recording {path}: {error.strerror}.") from None
    if len(content) > MOST_BYTES:
        raise TorchparityError(f"{path} is too large: a recording has at most {MOST_BYTES >> 20} MiB.")
    start = content[:200].replace(b" ", b"")
    if not start.startswith(_MAGIC[: len(start)]):
        raise TorchparityError(f"{path} is not a recording. Make one with `torchparity record -o FILE -- COMMAND`.")
    version = re.search(rb'"format":(\d{1,9})', start)
    if version and int(version[1]) > FORMAT:
        raise TorchparityError(
            f"{path} has the newer format {int(version[1])}, and this torchparity reads format {FORMAT}. Upgrade it."
        )
    *lines, rest = content.split(b"\n")
    if rest or not lines:
        raise TorchparityError(f"The recording {path} is {'truncated' if content else 'empty'}. Record it again.")
    header, *entries = (_parse(path, number, line) for number, line in enumerate(lines, 1))
    if len(entries) != header["calls"]:
        cause = "truncated" if len(entries) < header["calls"] else "damaged"
        raise TorchparityError(f"The recording {path} is {cause}: it has {len(entries)} of {header['calls']} calls.")
    calls: dict[str, list[Entry]] = {}
    for entry in entries:
        calls.setdefault(entry["op"], []).append(entry)
    return Recording(header["torch"], calls, header["left_out"])


def _parse(path: Path, number: int, line: bytes) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads(line)
        if number == 1:
            _require(document, format=int, torch=str, calls=int, left_out=dict)
            _require_names(list(document["left_out"]), list(document["left_out"].values()))
        else:
            _require(document, sites=list)
            for sketch in (document, document.get("forward", document)):
                _require(sketch, op=str, args=dict, hints=list)
                _require_names([sketch["op"]], document["sites"])
    except (ValueError, RecursionError) as error:
        cause = "it is not JSON" if isinstance(error, json.JSONDecodeError | RecursionError) else str(error)[:200]
        raise TorchparityError(f"The recording {path} is damaged at line {number}: {cause}.") from None
    return document


def _require(document: Any, **fields: type) -> None:
    for name, kind in fields.items():
        if not isinstance(document, dict) or type(document.get(name)) is not kind:
            raise ValueError(f"{name!r} is missing or of the wrong type")


def _require_names(ops: list[str], texts: list[Any]) -> None:
    for op in ops:
        if not _OPERATOR_NAME.fullmatch(op):
            raise ValueError(f"{op!r} is not an operator name")
    if not all(type(text) is str for text in texts):
        raise ValueError("a line or a reason is not text")
