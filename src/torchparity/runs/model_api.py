"""`check_model`: whether a user's model agrees with CPU eager on a target, and if not, which operators are at fault."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from torchparity.errors import TorchparityError
from torchparity.findings.causes import arrange
from torchparity.reports.folder import OutputFolder
from torchparity.reports.sharing import remove_folders
from torchparity.reports.wording import describe_our_bug
from torchparity.results import MODEL, Counts, Finding, Results
from torchparity.runs.executor import LocalExecutor
from torchparity.runs.model_job import ModelTask
from torchparity.runs.resuming import folder_for_check
from torchparity.runs.run import make_settings
from torchparity.scripts.writer import PRIVATE_SUFFIX, script_with_the_model
from torchparity.sources.models.sending import call_of_model, pickled_whole
from torchparity.sources.user_modules import own_folders
from torchparity.targets.interpreter import TargetsTorch
from torchparity.targets.names import anchored_target, takes_a_world_size

_JOB = "torchparity.runs.model_job:ModelJob"
_log = logging.getLogger("torchparity")


def check_model(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str = "inductor",
    dynamic: bool = False,
    parallelize: Callable[[Any, Any], Any] | None = None,
    world_size: int | None = None,
    out: str | os.PathLike[str] | None = None,
    timeout: float = 1800.0,
    imports: str | Iterable[str] = (),
) -> Results:
    """Compare `model(*args, **kwargs)` on `target` with CPU eager: outputs, gradients, and the tensors afterwards.

    `model` is a module or a function. A copy of it runs in other processes, so the caller's is left as it was. With
    `dynamic`, a compiler builds it for any size. On "dtensor", `parallelize(model, mesh)` applies the user's own plan
    in each rank. Files are written only if `out` is given.

    Raises TorchparityError if the model fails in eager, cannot be sent to a worker, passes a limit, or cannot run on
    the target at all.
    """
    started = time.monotonic()
    with folder_for_check(None if out is None else Path(out), False, _log.warning) as folder:
        settings = make_settings(target, (), "normal", 0, timeout, imports, False, world_size)
        args, kwargs = _checked_arguments(model, args, kwargs)
        if parallelize is not None and not takes_a_world_size(target):
            raise TorchparityError(f'`parallelize` needs target="dtensor", and the target is {target}.')
        TargetsTorch(target)  # says what is wrong with another interpreter
        threads = max(torch.get_num_threads(), 2)  # some faults are only in code that is generated for several
        with LocalExecutor((settings, own_folders(), threads), 1, _JOB, keeps_fallbacks=True) as executor:
            task = ModelTask(call_of_model(model, args, kwargs, parallelize, dynamic), torch.is_grad_enabled())
            results = Results(target, executor.prepare(), settings.seed, "normal", complete=True, programs=Counts())
            ((by_operator, private_files),) = executor.run(iter([task]))
        for result in by_operator:
            results.add(result)
        results.findings = [_with_script(found, target) if found.op == MODEL else found for found in results.findings]
        arrange(results)
        results.seconds = time.monotonic() - started
        if folder:
            options: dict[str, Any] = {
                "dynamic": dynamic,
                "parallelize": parallelize,
                "world_size": world_size,
                "timeout": timeout,
            }
            options |= {"target": anchored_target(target), "imports": settings.imports}
            for finding in (finding for finding in results.findings if finding.op == MODEL):
                private_files[_private_file(finding)] = _saved((model, args, kwargs, options, task.has_grad_mode))
            _write(results, private_files, folder)
    if results.internal_errors:
        raise TorchparityError(describe_our_bug(results))
    if not results.checked_anything:
        _log.warning("%s", results)
    return results


def _checked_arguments(model: object, args: object, kwargs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not callable(model) or isinstance(model, type):
        raise TorchparityError(f"The model must be a module or a function, and it is {model!r:.80}.")
    if not isinstance(args, tuple | list | torch.Tensor) or not isinstance(kwargs, Mapping | None):
        raise TorchparityError("Give `args` as a tuple, such as (x,) or (), and `kwargs` as a mapping.")
    if torch.is_autocast_enabled("cpu"):
        raise TorchparityError("The model runs in other processes, where autocast is off. Enter it inside the model.")
    return (args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {})


def _private_file(finding: Finding) -> str:
    return finding.repro.removesuffix(".py") + PRIVATE_SUFFIX


def _with_script(finding: Finding, target: str) -> Finding:
    heading = [f"the model on {os.path.basename(target)}: {finding.kind}; {finding.trigger}", finding.in_model]
    return replace(finding, script=script_with_the_model(heading, finding.severity))


def _saved(value: object) -> bytes:
    """What `script_with_the_model` loads. The search path comes first, since the model's classes need it."""
    return pickled_whole(own_folders()) + pickled_whole(value)


def _write(results: Results, private_files: dict[str, bytes], folder: OutputFolder) -> None:
    remove_folders(results, folder.path)
    for finding in results.findings:
        folder.write_script(finding)
        if content := private_files.get(_private_file(finding)):
            folder.write_private(_private_file(finding), content)
            _log.warning("Your tensors' real values are in %s. Don't share it.", folder.path / _private_file(finding))
    folder.write_results(results)
