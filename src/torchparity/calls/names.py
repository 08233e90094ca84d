"""How scripts spell operators and arguments."""

import keyword
import re

_TAKEN = frozenset("op device place result torch target run gradients sys storage mesh dist rank model build x".split())


def operator_source(op: str) -> str:
    source = "torch.ops"
    for part in op.split("."):
        source = f"getattr({source}, {part!r})" if keyword.iskeyword(part) else f"{source}.{part}"
    return source


def variable_name(label: str) -> str:
    name = re.sub(r"\W", "", label, flags=re.ASCII)
    return "x" + name[4:] if name.startswith("self") else name + "_" * (name in _TAKEN or keyword.iskeyword(name))
