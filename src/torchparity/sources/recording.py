"""A recording on disk: JSON, a line for the header and one for each call. Imports no torch."""

import codecs
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from torchparity.errors import TorchparityError
from torchparity.files import explaining_os_errors, parse_json, without_folders, write_atomically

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


def _without_paths(value: Any) -> Any:
    """Any text may hold one: an operator's argument as well as a site."""
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_paths, value))
    return without_folders(value) if isinstance(value, str) else value


def _line(document: Any) -> bytes:
    return json.dumps(_without_paths(document), separators=(",", ":")).encode() + b"\n"


def write_recording(path: Path, recording: Recording) -> int:
    """Write the file, and return how many calls had no room in it. Operators get the room in turns."""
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
        return _start_of(file.read(200)).startswith(_MAGIC)


def _start_of(content: bytes) -> bytes:
    return b"".join(content[:200].removeprefix(codecs.BOM_UTF8).split())


def read_recording(path: Path) -> Recording:
    with explaining_os_errors(f"read the recording {path}"), path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise TorchparityError(f"{path} is too large: a recording has at most {MOST_BYTES >> 20} MiB.")
    start = _start_of(content)
    if not start.startswith(_MAGIC[: len(start)]):
        raise TorchparityError(f"{path} is not a recording. Make one with `torchparity record -o FILE -- COMMAND`.")
    version = re.search(rb'"format":(\d{1,9})', start)
    if version and int(version[1]) > FORMAT:
        raise TorchparityError(
            f"{path} has the newer format {int(version[1])}, and this torchparity reads format {FORMAT}. Upgrade it."
        )
    numbered = enumerate(content.removeprefix(codecs.BOM_UTF8).splitlines(), 1)
    lines = [(number, line) for number, line in numbered if line.strip()]
    if not start or not (content.endswith(b"\n") or _is_json(lines[-1][1])):
        raise TorchparityError(f"The recording {path} is {'truncated' if start else 'empty'}. Record it again.")
    header, *entries = (_parse(path, number, line, is_header=number == lines[0][0]) for number, line in lines)
    if len(entries) != header["calls"]:
        cause = "truncated" if len(entries) < header["calls"] else "damaged"
        raise TorchparityError(f"The recording {path} is {cause}: it has {len(entries)} of {header['calls']} calls.")
    calls: dict[str, list[Entry]] = {}
    for entry in entries:  # release 0.1.0 wrote absolute paths
        calls.setdefault(entry["op"], []).append(entry | {"sites": _without_paths(entry["sites"])})
    return Recording(header["torch"], calls, _without_paths(header["left_out"]))


def _is_json(line: bytes) -> bool:
    try:
        parse_json(line)
    except ValueError:
        return False
    return True


def _parse(path: Path, number: int, line: bytes, is_header: bool) -> dict[str, Any]:
    try:
        document: dict[str, Any] = parse_json(line)
        if is_header:
            _require(document, format=int, torch=str, calls=int, left_out=dict)
            _require_names(list(document["left_out"]), list(document["left_out"].values()))
        else:
            _require(document, sites=list)
            for sketch in (document, document.get("forward", document)):
                _require(sketch, op=str, args=dict, hints=list)
                _require_names([sketch["op"]], document["sites"])
    except ValueError as error:
        cause = "it is not JSON" if isinstance(error, json.JSONDecodeError) else str(error)[:200]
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
