"""A finding as a script that needs only torch and the target. It fails while the fault is there.

The script defines `run`, which makes the call and returns the part of the results that is wrong, and tries that on both
sides. The target's `Harness` lays those parts out.
"""

import io
import math
import platform
import re
from typing import NamedTuple

import torch

from torchparity.calls import build, literals
from torchparity.calls.gradients import gradients, has_strided_incoming, strided
from torchparity.calls.source import tensor_names
from torchparity.errors import describe_exit
from torchparity.findings.example import Example
from torchparity.findings.oracle import Trial
from torchparity.findings.wording import describe_answers
from torchparity.judge.comparison import snapshot_at
from torchparity.judge.observation import ErrorKind
from torchparity.judge.verdict import Place
from torchparity.judge.wording import unravel
from torchparity.targets.script import Harness, ScriptParts, indented

# In place of ".py", for the file that holds a private call's values.
PRIVATE_SUFFIX = ".private-values.pt"
_MOST_LINES = 25
# In characters: enough to know the error again, and too few to reach an address.
_WORDS_OF_A_FAULT = 32
_RETURNED = "the call returned"
_IN_A_CHILD = [
    "import os, subprocess, sys",
    'if "TORCHPARITY_IN_CHILD" not in os.environ:  # the target exits with status 0, which would look like success',
    '    child = subprocess.run([sys.executable, __file__], env=os.environ | {"TORCHPARITY_IN_CHILD": "1"}, stdout=-1)',
    f'    sys.exit(None if b"{_RETURNED}" in child.stdout else "the process ended during the call")',
]
_BY_KIND = {
    "type": "'Tensor' if torch.is_tensor({0}) else type({0}).__name__",
    "shape": "{0}.shape",
    "dtype": "{0}.dtype",
    "stride": "[stride for stride, size in zip({0}.stride(), {0}.shape) if size > 1]",
}
_LOOKED_AT = {
    "type": "the type of ",
    "shape": "the shape of ",
    "dtype": "the dtype of ",
    "stride": "the strides of ",
}


def write_script(example: Example, harness: Harness, timeout: float, heading: list[str], public: str | None) -> str:
    """`public` is a function that reaches the call's operator. The script calls that, if the target allows it."""
    call, is_program = example.trial.call, example.trial.call.callee is not None
    harness = harness.for_call(call)
    calls_public = bool(public and harness.can_call(public) and not example.prelude)
    versions = "" if harness.versions in _platform() else harness.versions  # Inductor's is torch's own
    setting = [_platform(), versions, f"{public} reaches this operator" if public and not calls_public else ""]
    parts = _parts(example, harness, timeout)
    opening = list(map(_comment, [*heading, "; ".join(filter(None, setting))]))
    if example.trial.actual.fatal and example.trial.actual.message.endswith(describe_exit(0)):
        opening += _IN_A_CHILD
        parts = parts._replace(on_target=[*parts.on_target, f'print("{_RETURNED}")'])
    lines = harness.lines(parts)
    if harness.can_compact and not is_program and len(opening) + len(lines) > _MOST_LINES:
        lines = [line for line in lines if line]
        if len(opening) + len(lines) > _MOST_LINES:
            lines = [line for line in harness.lines(parts._replace(compact=True)) if line]
    if public and calls_public:
        overload = re.compile(re.escape(literals.operator(call.op)) + r"(?!\w)")
        lines = [overload.sub(public, line) for line in lines]
    return "\n".join([*opening, *lines]) + "\n"


def _platform() -> str:
    return f"torch {torch.__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"


def script_with_the_model(heading: list[str], severity: str) -> str:
    """For a difference that could not be located. It checks the user's whole model again, from a private file."""
    lines = [
        "import pickle, sys, torch, torchparity",
        "",
        f'with open(__file__.removesuffix(".py") + "{PRIVATE_SUFFIX}", "rb") as file:',
        "    sys.path += pickle.load(file)",
        "    model, args, kwargs, options, has_grad_mode = pickle.load(file)",
        "with torch.set_grad_enabled(has_grad_mode):",
        "    results = torchparity.check_model(model, args, kwargs, **options)",
        f"assert not results.{severity}s, str(results)",
    ]
    return "\n".join([*map(_comment, [*heading, _platform()]), *lines]) + "\n"


def private_values(example: Example) -> bytes:
    """The file that the script of a private call loads: all that it needs which comes from the user's tensors."""
    specs, difference = [spec for _, spec in example.trial.call.tensors()], example.trial.difference
    storages = [build.new_storage([specs[position] for position in group]) for group in build.storage_groups(specs)]
    file = io.BytesIO()
    torch.save(
        {"storages": storages, "tolerance": difference.tolerance * 0.99, "condition": difference.condition}, file
    )
    return file.getvalue()


def _parts(example: Example, harness: Harness, timeout: float) -> ScriptParts:
    trial, difference = example.trial, example.trial.difference
    run_on_cpu, run_on_target = f"run{harness.cpu_arguments}", f"run{harness.target_arguments}"
    if difference.kind not in ("crash", "hang", "raises", "accepts"):
        probe, assertion = probe_for(trial)
        on_cpu, on_target = [f"expected = {run_on_cpu}"], [*harness.in_context(f"actual = {run_on_target}"), assertion]
    elif trial.expected.returned:
        probe = harness.finished_result
        on_cpu, on_target = [f"{run_on_cpu}  # works on the CPU"], harness.in_context(run_on_target)
    else:
        probe, on_cpu = harness.finished_result, []
        on_target = ["try:", *indented(harness.in_context(run_on_target)), "except Exception as error:"]
        if trial.actual.error_kind is ErrorKind.DEVICE_FAULT:
            words = trial.actual.message.partition(": ")[2][:_WORDS_OF_A_FAULT]
            on_target += [f"    if {words!a} in str(error):  # that is no refusal", "        raise"]
        on_target.append('    print("refused, as on the CPU:", error)')
        if difference.kind == "accepts":
            on_target += ["else:", '    raise SystemExit("accepted a call that the CPU refuses")']
    if repeats := _repeats(example):
        on_target = [f"for _ in range({repeats}):", *indented(on_target)]
    helpers = [gradients] * trial.call.grad + [strided] * has_strided_incoming(trial.call)
    helpers += [difference.helper] if difference.helper else []
    about = trial.call, example.prelude, difference.kind, trial.expected.returned
    return ScriptParts(*about, probe, helpers, _setup(example, timeout), on_cpu, on_target)


def _repeats(example: Example) -> int:
    """How often a failure that depends on chance needs trying."""
    if frequency := example.frequency:
        return 200 if example.was_seen_once else max(200, 20 * frequency.runs // frequency.failures)
    return 100 if example.trial.expected.drew_random and example.trial.difference.kind == "value" else 0


def _setup(example: Example, timeout: float) -> list[str]:
    """What makes the fault show, and the script end."""
    setup = []
    if example.trial.call.private:
        setup.append(f'private = torch.load(__file__.removesuffix(".py") + "{PRIVATE_SUFFIX}")')
    if example.trial.difference.kind == "hang":
        setup.append(f'__import__("faulthandler").dump_traceback_later({timeout:g}, exit=True)')
    if example.trial.expected.drew_random:
        setup.append("torch.manual_seed(0)")
    if example.needs_dirty_memory:  # only glibc can be told to fill fresh memory
        setup.append('getattr(__import__("ctypes").CDLL(None), "mallopt", max)(-6, 0xA5)  # fresh memory is not zeros')
    return setup


def _comment(text: str) -> str:
    """One line, whatever a target put in its error."""
    return "# " + "".join(character if character.isprintable() else " " for character in text)[:200]


class Probe(NamedTuple):
    # An expression over `result` and the call's tensors. Its value on the two sides is `expected` and `actual`.
    expression: str
    assertion: str


def probe_for(trial: Trial) -> Probe:
    """For a call that returns on both sides. A private call's tolerance and condition come from its private file."""
    difference, names = trial.difference, tensor_names(trial.call)

    def name(place: Place | None) -> str:
        if place is None:
            return "result"
        return names[place.number] if place.is_input else "result" + _subscripts(trial.expected.structure, place.number)

    subject, condition = name(difference.place), difference.condition or "actual == expected"
    if difference.condition and trial.call.private:
        condition = "eval(private['condition'])"
    assertion = f"assert {condition}, {_message(trial, subject)}"
    if difference.probe:
        items = "result" if trial.expected.structure.startswith("(") else "[result]"
        return Probe(difference.probe.format(subject, first=next(iter(names), ""), items=items), assertion)
    if difference.kind == "value":
        return _for_values(trial, subject)
    if difference.kind == "alias":
        shares = f"{subject}.untyped_storage() is {name(difference.other)}.untyped_storage()"
        view = f'f"a view of {name(difference.other)} at offset {{{subject}.storage_offset()}}"'
        return Probe(f'{view} if {shares} else "no view of {name(difference.other)}"', assertion)
    if difference.kind == "type" and difference.place is None:
        items = "(result if isinstance(result, (tuple, list)) else [result])"
        types = f"['Tensor' if torch.is_tensor(item) else type(item).__name__ for item in {items}]"
        return Probe(f"{types}[slice(None) if isinstance(result, (tuple, list)) else 0]", assertion)
    return Probe(_BY_KIND[difference.kind].format(subject), assertion)


def _message(trial: Trial, subject: str) -> str:
    """The source of what a failed assertion says."""
    difference = trial.difference
    expected, actual = describe_answers(trial)
    if difference.kind == "mutation":
        return f"{f'the CPU {expected}, but the target {actual}: '!a} + str(actual)"
    if difference.condition:
        return f"{f'{subject} should be {expected}, but the target gives '!a} + str(actual)"
    what = f"{_LOOKED_AT.get(difference.kind, '')}{subject}"
    return f'f"{what}: {{expected}} on the CPU, but {{actual}} on the target"'


def _for_values(trial: Trial, subject: str) -> Probe:
    difference = trial.difference
    assert difference.place is not None and difference.position is not None
    want = snapshot_at(trial.expected, difference.place)
    assert want is not None
    # Other elements have other tolerances, so only an exact result is compared whole.
    index = list(unravel(difference.position, want.shape)) if difference.tolerance and math.prod(want.shape) > 1 else ""
    widen = ".to(torch.complex64)" if want.dtype == "complex32" else ".double()" if "float8" in want.dtype else ""
    tolerance = "private['tolerance']" if trial.call.private else f"{difference.tolerance * 0.99:.3g}"
    assertion = f"torch.testing.assert_close(actual, expected, rtol=0, atol={tolerance}, equal_nan=True)"
    return Probe(f"{subject}.cpu(){widen}{index}", assertion)


def _subscripts(structure: str, number: int) -> str:
    """Those that lead to an item, in a result such as "(Tensor, (Tensor, Tensor))"."""
    path: list[int] = []
    for token in re.findall(r"[(),]|[^(), ][^(),]*", structure):
        if token == "(":
            path.append(0)
        elif token == ")":
            path.pop()
        elif token == ",":
            path[-1] += 1
        elif (number := number - 1) < 0:
            break
    return "".join(f"[{step}]" for step in path)
