"""From what a user types after `--op` to overload names."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torchparity.calls.operators import INCIDENTAL, is_backward, is_in
from torchparity.errors import TorchparityError, unknown
from torchparity.sources.catalogue import Catalogue

_PREFIXES = ("torch.ops.", "torch.", "Tensor.")


def select_ops(catalogue: Catalogue, patterns: Iterable[str]) -> list[str]:
    """The overloads that any pattern matches, or all of them if there is no pattern."""
    patterns = list(patterns)
    if not patterns:
        return sorted(catalogue.ops)
    if not (parts := split_patterns(patterns)):
        raise TorchparityError("--op is empty. Give a name such as 'index_add', or leave it out to check everything.")
    return sorted({op for part in parts for op in _match(catalogue, part) or _fail(catalogue, part)})


def split_patterns(patterns: Iterable[str]) -> list[str]:
    return [part.strip() for pattern in patterns for part in pattern.split(",") if part.strip()]


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def normalise(pattern: str) -> str:
    pattern = pattern.replace("::", ".")
    for prefix in _PREFIXES:
        pattern = pattern.removeprefix(prefix)
    return "nn.functional." + pattern[2:] if pattern.startswith("F.") else pattern


def _match(catalogue: Catalogue, pattern: str) -> set[str]:
    name = normalise(pattern)
    if is_glob(name):
        found = {op for op in catalogue.ops if any(fnmatchcase(form, name) for form in _spellings(op, name))}
        public = [entry for entry in catalogue.names if "." in entry and fnmatchcase(entry, name)]
        return found.union(*(_forms(catalogue, entry) for entry in public))
    for exact in (name, f"aten.{name}"):
        if exact in catalogue.ops:
            return {exact}
    if custom := {op for op in catalogue.given if name in (op.rpartition(".")[0], op.rpartition(".")[0].rstrip("_"))}:
        if not name.startswith("aten."):
            return custom
    if name.startswith("aten.") or (name.endswith("_") and not name.endswith("__")):
        base = name.removeprefix("aten.")
        return {op for op, facts in catalogue.ops.items() if base in (facts["family"], op.split(".")[1])}
    return _forms(catalogue, name)


def _spellings(op: str, glob: str) -> tuple[str, ...]:
    """ATen's namespace counts only where the glob spells it, or `a*` would match everything."""
    namespace, base, overload = op.split(".")
    qualified = (op, f"{namespace}.{base}") if namespace != "aten" or glob.startswith(("aten.", "*.")) else ()
    return f"{base}.{overload}", base, *qualified


def _forms(catalogue: Catalogue, name: str) -> set[str]:
    """A name's functional, in-place and out= overloads, with the kernels behind it and their backward."""
    ops = catalogue.ops
    stem = name.removeprefix("nn.functional.").replace(".", "_")
    own = {op for op, facts in ops.items() if facts["family"] == stem}
    reached = catalogue.names.get(name) or catalogue.names.get(f"nn.functional.{name}", [])
    behind = [op for op in reached if stem in op or is_backward(op)]
    if all(ops[op]["composite"] for op in behind if not is_backward(op)):
        behind += [op for op in reached if not ops[op]["view"] and not is_in(op, INCIDENTAL)]
    families = {ops[op]["family"] for op in behind if stem in op or is_backward(op)}
    # A method such as `half` stands for nothing but what is incidental to others.
    return own | set(behind) | {op for op, facts in ops.items() if facts["family"] in families} or set(reached)


def _fail(catalogue: Catalogue, pattern: str) -> set[str]:
    name = normalise(pattern)
    for op, reason in catalogue.unreached.items():
        if name in _spellings(op, "aten."):
            raise TorchparityError(f"{op} cannot be checked: {reason}.")
    choices = [*catalogue.ops, *catalogue.names, *(facts["family"] for facts in catalogue.ops.values())]
    hint = "`torchparity list ops` shows them all."
    if "." in name and name.split(".")[0] not in {choice.split(".")[0] for choice in choices}:
        hint = "A custom operator needs an --import file that calls torchparity.add_sample."
    raise unknown("operator", name, choices, hint)
