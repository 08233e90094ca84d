"""One line from a compiler's error, which may be pages long, or have gone to stderr instead."""

import re

# What torch says when a graph cannot hold a call, whichever compiler comes next.
_CANNOT_TRACE = re.compile(
    r"GuardOnDataDependent|DataDependentOutput|DynamicOutputShape|UnsupportedOperator|UnsupportedFakeTensor"
    r"|ConstraintViolation|Guard failed|this is banned|not implemented for '"
)
_OUT_OF_MEMORY = re.compile(r"bad_alloc|out of memory|MemoryError|can't allocate|Failed to allocate|RESOURCE_EXHAUSTED")
# The instruction that an MLIR error quotes, which changes from case to case.
_QUOTED = re.compile(r':? (%\S+ = )?"[\w.]+"\(.*')
_MOST_REASONS = 6


def _chain(error: BaseException) -> list[BaseException]:
    """The error and those that it wraps, the innermost last."""
    chain = [error]
    while (inner := getattr(chain[-1], "inner_exception", None) or chain[-1].__cause__) and inner not in chain:
        chain.append(inner)
    return chain


def printed_reasons(stderr: str, pattern: str | None) -> list[re.Match[str]]:
    return list(re.finditer(pattern, stderr, re.MULTILINE))[:_MOST_REASONS] if pattern else []


def summary(error: BaseException, stderr: str, reason_on_stderr: str | None = None) -> str:
    cause = _chain(error)[-1]
    if reasons := printed_reasons(stderr, reason_on_stderr):
        return f"{type(cause).__name__}: {reasons[0][reasons[0].lastindex or 0][:400]}"
    if reported := re.search(r"(?:^| )error: *(\S.*)", f"{stderr}\n{cause}", re.MULTILINE):
        return "error: " + _QUOTED.sub("", reported[1])[:300]
    first = str(cause).strip().partition("\n")[0]
    return f"{type(cause).__name__}: {first[:400]}"


def lacks_a_lowering(error: BaseException, words: str, pattern: str | None) -> bool:
    chain = _chain(error)
    text = "\n".join([words, *(f"{type(link).__name__}: " for link in chain)])
    declined = any(isinstance(link, NotImplementedError) for link in chain)
    return declined or bool(_CANNOT_TRACE.search(text) or (pattern and re.search(pattern, text, re.MULTILINE)))


def ran_out_of_memory(text: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(text))
