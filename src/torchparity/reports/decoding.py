"""From parsed JSON to the dataclasses of `results`, checking each value against its annotation."""

import dataclasses
import re
import types
from collections import Counter
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

from torchparity.files import without_folders
from torchparity.results import KINDS, SEVERITIES, Finding

# A folder may come from another machine. What it names is read, and written again by `merge`, so it must stay inside.
_SCRIPT_PATH = re.compile(r"repros/\w[\w.+-]*")
_NOUNS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", list: "a list", dict: "a table"}
_annotations = cache(get_type_hints)


def decode(annotation: Any, value: Any, where: str = "") -> Any:
    """Raises ValueError, naming the place. Fields that a later release added are passed over."""
    if type(value) is annotation or annotation is Any:
        return value
    origin, items = get_origin(annotation), get_args(annotation)
    if origin is types.UnionType:
        return None if value is None else decode(items[0], value, where)
    if origin in (list, tuple):
        return origin(decode(items[0], item, f"{where}[{n}]") for n, item in enumerate(decode(list, value, where)))
    if origin in (dict, Counter):
        inner, table = items[1] if origin is dict else int, decode(dict, value, where)
        return origin({key: decode(inner, item, f"{where}[{key!r}]") for key, item in table.items()})
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return _decode_fields(annotation, decode(dict, value, where), where and f"{where}.")
    if annotation is float and type(value) is int:
        return float(value)
    raise ValueError(f"{where or 'it'} should be {_NOUNS[annotation]}, and is {value!r:.40}")


def _decode_fields(record: type, document: dict[str, Any], prefix: str) -> Any:
    values = {}
    for field in dataclasses.fields(record):
        if field.name in document:
            values[field.name] = decode(_annotations(record)[field.name], document[field.name], prefix + field.name)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{prefix}{field.name} is missing")
    return record(**values)


def script_path(name: str) -> str:
    """`name`, if it is a file in repros/."""
    if not _SCRIPT_PATH.fullmatch(name):
        raise ValueError(f"it names {name!r}, which is not a file in repros/")
    return name


def checked_finding(finding: Finding) -> Finding:
    """Check what a stored finding's types can't say. Release 0.1.0 stored absolute paths, and no `ops` or `cause`."""
    if finding.kind not in KINDS or finding.severity not in SEVERITIES:
        raise ValueError(f"a finding is a {finding.kind!r} {finding.severity!r}, and there is none such")
    for name in (finding.repro, *(finding.repro.removesuffix(".py") + suffix for suffix in finding.attachments)):
        script_path(name)
    sites = tuple(map(without_folders, finding.sites))
    return dataclasses.replace(
        finding, sites=sites, ops=finding.ops or (finding.op,), cause=finding.cause or finding.id
    )
