"""A finding as a script that needs only torch and the target. It fails while the fault is there.

The script defines `run`, which makes the call and returns the part of the results that is wrong, and tries that on both
sides. The target's `Harness` lays those parts out.
"""

import io

import torch

from torchparity.calls import build
from torchparity.calls.gradients import gradients
from torchparity.errors import describe_exit
from torchparity.findings.example import Example
from torchparity.scripts.probes import probe_for
from torchparity.targets.script import Harness, ScriptParts, indented

# In place of ".py", for the file that holds a private call's values.
PRIVATE_SUFFIX = ".private-values.pt"
_MOST_LINES = 25
_RETURNED = "the call returned"
_IN_A_CHILD = [
    "import os, subprocess, sys",
    'if "TORCHPARITY_IN_CHILD" not in os.environ:  # the target exits with status 0, which would look like success',
    '    child = subprocess.run([sys.executable, __file__], env=os.environ | {"TORCHPARITY_IN_CHILD": "1"}, stdout=-1)',
    f'    sys.exit(None if b"{_RETURNED}" in child.stdout else "the process ended during the call")',
]


def write_script(example: Example, harness: Harness, timeout: float, heading: list[str]) -> str:
    parts, opening = _parts(example, harness, timeout), list(map(_comment, heading))
    if example.trial.actual.fatal and example.trial.actual.message.endswith(describe_exit(0)):
        opening += _IN_A_CHILD
        parts = parts._replace(on_target=[*parts.on_target, f'print("{_RETURNED}")'])
    lines = harness.lines(parts)
    if harness.can_compact and len(opening) + len(lines) > _MOST_LINES:
        lines = [line for line in lines if line]
        if len(opening) + len(lines) > _MOST_LINES:
            lines = [line for line in harness.lines(parts._replace(compact=True)) if line]
    return "\n".join([*opening, *lines]) + "\n"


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
        on_target.append('    print("refused, as on the CPU:", error)')
        if difference.kind == "accepts":
            on_target += ["else:", '    raise SystemExit("accepted a call that the CPU refuses")']
    if repeats := _repeats(example):
        on_target = [f"for _ in range({repeats}):", *indented(on_target)]
    helpers = [function for function in (gradients if trial.call.grad else None, difference.helper) if function]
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
    if example.needs_dirty_memory:
        setup.append('__import__("ctypes").CDLL(None).mallopt(-6, 0xA5)  # glibc: fresh memory is not zeros')
    return setup


def _comment(text: str) -> str:
    """One line, whatever a target put in its error."""
    return "# " + "".join(character if character.isprintable() else " " for character in text)[:200]
