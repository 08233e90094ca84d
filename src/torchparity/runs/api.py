"""`torchparity check` as a function."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from torchparity.baselines.gate import Gate
from torchparity.errors import TorchparityError
from torchparity.reports.wording import describe_our_bug
from torchparity.results import Results
from torchparity.runs.resuming import folder_for_check
from torchparity.runs.run import Listener, as_list, make_settings, run_check


def check(
    target: str,
    *,
    ops: str | Iterable[str] = (),
    dtypes: str | Iterable[str] = (),
    effort: Literal["quick", "normal", "deep"] = "normal",
    seed: int = 0,
    jobs: int | None = None,
    timeout: float = 30.0,
    imports: str | Iterable[str] = (),
    out: str | os.PathLike[str] | None = None,
    large: bool = False,
    world_size: int | None = None,
    calls: str | os.PathLike[str] | None = None,
    resume: bool = False,
    shard: str | None = None,
    ray: str | None = None,
    baseline: str | os.PathLike[str] | None = None,
    update_baseline: bool = False,
    strict: bool = False,
) -> Results:
    """Check `target` against CPU eager. The arguments mean what the command's options do.

    Operators run in other processes, which is why a target is given by name, such as "mps" or "kernels.py:run".
    Files are written only if `out` is given. Raises TorchparityError if the run could not start or checked nothing,
    or if torchparity itself failed on an operator.
    """
    announce = logging.getLogger("torchparity").warning
    with folder_for_check(None if out is None else Path(out), resume, announce) as folder:
        settings = make_settings(target, dtypes, effort, seed, timeout, imports, large, world_size, calls)
        gate = Gate(None if baseline is None else Path(baseline), update_baseline, strict)
        results = run_check(settings, as_list(ops), jobs, folder, Listener(), shard=shard, ray=ray, gate=gate)
    if results.internal_errors:
        raise TorchparityError(describe_our_bug(results))
    require_something_checked(results)
    return results


def require_something_checked(results: Results) -> None:
    """Raise if no case was checked, unless a bug of ours is the reason."""
    if not (results.checked_anything or results.internal_errors or (results.baseline and results.baseline.lost)):
        reasons = {reason for counts in results.ops.values() for reason in counts.not_checked}
        because = "; ".join(sorted(reasons)[:3]) or "the CPU refused every call, perhaps for its dtype"
        raise TorchparityError(f"Nothing was checked on {results.target}: {because}.")
