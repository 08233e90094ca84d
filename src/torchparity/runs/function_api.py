"""`check_function`: whether a user's kernel agrees with its plain reference, on every variation of an example."""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from torchparity.calls.custom import FUNCTION
from torchparity.calls.dtypes import COMMON, DTYPES
from torchparity.errors import TorchparityError
from torchparity.findings.causes import arrange
from torchparity.reasons import Reason
from torchparity.reports.wording import describe_our_bug, why_unchecked
from torchparity.results import Results
from torchparity.runs.executor import LocalExecutor
from torchparity.runs.resuming import folder_for_check
from torchparity.runs.run import as_list, make_settings
from torchparity.sources.functions.binding import binding, name_of
from torchparity.sources.functions.examples import Examples, read_examples
from torchparity.targets.importing import import_user_code
from torchparity.targets.names import OWN_DEVICES
from torchparity.targets.user_function import with_itself_as_reference

_DEFINITION = "torchparity_function"
_JOB = "torchparity.runs.function_job:FunctionJob"
_log = logging.getLogger("torchparity")


def check_function(
    function: Callable[..., Any],
    reference: Callable[..., Any] | None,
    examples: Sequence[Sequence[Any]],
    *,
    device: str | torch.device = "cpu",
    dtypes: str | torch.dtype | Iterable[str | torch.dtype] | None = None,
    accepts: Callable[..., Any] | None = None,
    effort: Literal["quick", "normal", "deep"] = "normal",
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    timeout: float = 30.0,
    imports: str | Iterable[str] = (),
) -> Results:
    """Compare `function` on `device` with `reference` on the CPU, on every variation of the argument tuples `examples`.

    Where an example's tensor requires grad, gradients are compared too. With no reference, the function is held to
    itself: its gradients to finite differences, and its results to those on contiguous copies. `dtypes` are by default
    all of the first tensor's kind. `accepts(*args)` says whether a varied call is in the function's domain, and so does
    raising NotImplementedError. Files are written only if `out` is given.

    Raises TorchparityError if the reference refuses an example, or the function accepts no varied call.
    """
    started, device = time.monotonic(), str(device)
    if _DEFINITION in sys.modules:  # each worker would start workers of its own
        raise TorchparityError("Workers import the function's module, so call check_function inside a function.")
    _require_functions(function=function, reference=reference, accepts=accepts)
    label, own = f"{name_of(function)} on {device}", OWN_DEVICES.get(device.partition(":")[0])
    with folder_for_check(None if out is None else Path(out), False, _log.warning) as folder:
        if own and reference is None:  # the function itself runs here once
            import_user_code(own)
        with torch.enable_grad():
            found = read_examples(function, reference, _checked(examples), device)
        names = [dtypes] if isinstance(dtypes, str | torch.dtype) else dtypes or _usual_dtypes(found)
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, f"{_DEFINITION}.py")
            modules = [*filter(None, [own]), *as_list(imports)]
            settings = make_settings(f"{path}:Kernel", as_list(names), effort, seed, timeout, modules, False, None)
            path.write_text(_definition(function, reference, accepts, found, device, settings.dtypes))
            try:
                with LocalExecutor((settings, str(path)), 1, _JOB, keeps_fallbacks=True) as executor:
                    results = Results(label, executor.prepare(), seed, settings.effort.name.lower(), complete=True)
                    for result in executor.run(iter([found.calls])):
                        results.add(result)
            except TorchparityError as error:
                raise TorchparityError(str(error).replace(settings.target, label).replace(str(path), label)) from None
        # A script's heading names its operator and its target.
        heading = f"{FUNCTION} on {settings.target}"
        results.findings = [
            replace(each, script=each.script.replace(heading, ascii(label)[1:-1]).replace(settings.target, device))
            for each in results.findings
        ]
        arrange(results)
        results.seconds = time.monotonic() - started
        if folder:
            for finding in results.findings:
                folder.write_script(finding)
            folder.write_results(results)
    if results.internal_errors:
        raise TorchparityError(describe_our_bug(results))
    _require_varied_calls(results, len(found.calls) * len(settings.dtypes))
    return results


def _require_functions(**functions: object) -> None:
    for name, function in functions.items():
        if isinstance(function, torch.nn.Module) and any(x.requires_grad for x in function.parameters()):
            raise TorchparityError(
                f"`{name}` is a module with parameters, which would not be varied or have their gradients compared. "
                "Pass them as arguments, as with torch.func.functional_call, or use check_model."
            )
        if isinstance(function, type) or not (callable(function) or (function is None and name != "function")):
            hint = " For an autograd function, give its `apply`." if isinstance(function, type) else ""
            raise TorchparityError(f"`{name}` must be a function, and it is {function!r:.80}.{hint}")


def _checked(examples: object) -> list[Sequence[Any]]:
    is_list = isinstance(examples, tuple | list) and all(isinstance(example, tuple | list) for example in examples)
    if not (is_list and examples):
        raise TorchparityError("Give `examples` as a list of argument tuples, such as [(x, weight)].")
    assert isinstance(examples, tuple | list)
    if len({len(example) for example in examples}) > 1:
        raise TorchparityError("All examples must have the same number of arguments. Spell out the defaults.")
    return list(examples)


def _usual_dtypes(found: Examples) -> list[str]:
    """Those of the examples' kind: a kernel for floats is not asked about integers."""
    left_alone = found.facts.structures | found.facts.bounds.keys()
    names = [spelt.split()[-1] for spelt in found.parameters.split(", ")]
    first = [
        next((t.dtype for slot, t in call.tensors() if names[slot[0]] not in left_alone and t.kind != "bool"), "bool")
        for call in found.calls
    ]
    return [*first, *(name for name in COMMON if DTYPES[name].kind in {DTYPES[dtype].kind for dtype in first})]


def _definition(
    function: Any, reference: Any, accepts: Any, found: Examples, device: str, dtypes: Iterable[str]
) -> str:
    """The module that defines the operator and the target in each worker."""
    if reference is None:
        setup = (*binding({"kernel": function}), *with_itself_as_reference(device))
    else:
        setup = binding({"kernel": function, "reference": reference})
    given = {tensor.dtype for call in found.calls for _, tensor in call.tensors()}
    taken = sorted({*dtypes, *given, *(["int32"] if found.facts.bounds else [])})
    arguments = found.parameters, found.facts, device, taken, setup, binding({"accepts": accepts}) if accepts else ()
    return (
        "from torchparity.calls.custom import CustomFacts\n"
        "from torchparity.targets.user_function import function_target\n"
        f"Kernel = function_target{arguments!a}\n"
    )


def _require_varied_calls(results: Results, unvaried: int) -> None:
    """A pass on the examples alone says next to nothing."""
    counts = results.ops[FUNCTION]
    if not results.findings and counts.passed <= 2 * unvaried + 2:
        refused = counts.not_checked[Reason.NOT_IMPLEMENTED]
        why = "it raised NotImplementedError" if refused else why_unchecked(counts)
        raise TorchparityError(
            f"{results.target} was checked on only {counts.passed} calls, too few to be varied ones: "
            f"{why if counts.cases > counts.passed else 'the reference or `accepts` turned the others down'}."
        )
