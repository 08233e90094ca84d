"""Asserting that a function implements an operator, or matches a reference."""

import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from torchparity.errors import TorchparityError
from torchparity.reports.wording import describe_failure
from torchparity.results import Results
from torchparity.runs.api import check
from torchparity.runs.function_api import check_function
from torchparity.runs.run import as_list
from torchparity.sources.catalogue import load_catalogue
from torchparity.sources.functions.binding import binding
from torchparity.sources.patterns import normalise, select_ops
from torchparity.targets.names import OWN_DEVICES


def assert_implements(
    function: Callable[..., Any],
    op: object,
    *,
    device: str = "cpu",
    dtypes: str | Iterable[str] = (),
    effort: Literal["quick", "normal", "deep"] = "normal",
    seed: int = 0,
    timeout: float = 30.0,
    imports: str | Iterable[str] = (),
    strict: bool = False,
) -> Results:
    """Raise AssertionError, with a script, unless `function` does what the overload `op` does on the CPU.

    `function` takes the operator's own arguments, with tensors on `device`, and raises NotImplementedError for those
    that it doesn't support. It runs in other processes, so it may crash. `op` is an overload or its name; a name alone,
    such as "flip", means its default overload. The other arguments are those of `torchparity.check`.
    """
    __tracebackhide__ = True
    if not callable(function):
        raise TorchparityError(f"assert_implements takes the function first and the operator second, not {function!r}.")
    if "torchparity.testing.kernel_target" in sys.modules:  # each worker would start workers of its own
        raise TorchparityError("Workers import the function's module, so call assert_implements inside a function.")
    own_module = OWN_DEVICES.get(str(device).partition(":")[0])
    modules = [own_module, *as_list(imports)] if own_module else imports
    name = _overload(op)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "torchparity_kernel.py"
        path.write_text(
            "from torchparity.testing.kernel_target import kernel_target\n"
            f"Kernel = kernel_target({name!a}, {str(device)!a}, {binding({'kernel': function})!a})\n"
        )
        target, label = f"{path}:Kernel", getattr(function, "__name__", "the function")
        try:
            results = check(target, ops=name, dtypes=dtypes, effort=effort, seed=seed, timeout=timeout, imports=modules)
        except TorchparityError as error:
            raise TorchparityError(str(error).replace(target, label).replace(str(path), label)) from None
    results.strict = strict
    if results.failed:
        raise AssertionError(f"{label} is not {name}.\n\n{describe_failure(results).replace(target, label)}")
    results.target = label
    return results


def assert_matches(
    function: Callable[..., Any],
    reference: Callable[..., Any] | None,
    examples: Sequence[Sequence[Any]],
    *,
    strict: bool = False,
    **options: Any,
) -> Results:
    """Raise AssertionError, with a script, if `check_function` finds an error. It takes the same options."""
    __tracebackhide__ = True
    results = check_function(function, reference, examples, **options)
    results.strict = strict
    if results.failed:
        other = "its reference" if reference else "itself"
        raise AssertionError(f"{results.target} does not match {other}.\n\n{describe_failure(results)}")
    return results


def _overload(op: object) -> str:
    """A function has one signature, so it can stand for only one overload."""
    if not isinstance(op, str) and not type(op).__module__.startswith("torch."):
        raise TorchparityError(f"Give the operator as torch.ops.aten.flip.default or by name, not as {op!r}.")
    name, catalogue = normalise(str(op).strip()), load_catalogue()
    for candidate in (name, f"aten.{name}", f"{name}.default", f"aten.{name}.default"):
        if candidate in catalogue.ops:
            return candidate
    if re.fullmatch(r"(?!aten\.|nn\.)\w+\.\w+(\.\w+)?", name) and name not in catalogue.names:
        return name if name.count(".") == 2 else f"{name}.default"  # a custom operator, whose samples the imports give
    forms = select_ops(catalogue, [name])
    raise TorchparityError(f"Name one overload of {name}: {', '.join(forms[:12])}{', ...' if forms[12:] else ''}.")
