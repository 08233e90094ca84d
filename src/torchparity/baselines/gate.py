"""What decides whether a run fails: its baseline, and whether warnings count."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchparity.baselines.comparison import Comparison, Rerun
from torchparity.baselines.entries import SOME_PROGRAMS, Baseline, Fault, Scope
from torchparity.baselines.syntax import HEADING, format_baseline, format_entry, parse_baseline
from torchparity.baselines.updating import updated
from torchparity.errors import TorchparityError
from torchparity.files import explaining_os_errors, read_text, write_atomically
from torchparity.results import BaselineOutcome, Results
from torchparity.targets.identity import is_one_target, portable_name


@dataclass(frozen=True)
class Gate:
    baseline: Path | None = None
    update: bool = False
    strict: bool = False

    def validate(self, target: str, imports: Iterable[str]) -> None:
        """Raises TorchparityError if the baseline can't be used, or is another target's. Call it before the run."""
        if self.baseline is None:
            if self.update:
                raise TorchparityError("--update-baseline needs --baseline FILE, to say which file to write.")
            return
        path, baseline = self.baseline, self._read(self.baseline)
        name = portable_name(target, path.resolve().parent)
        if baseline.targets and not any(is_one_target(own, name, path.resolve().parent) for own in baseline.targets):
            raise TorchparityError(
                f"{path} is the baseline of {' or '.join(baseline.targets)}, not of {name}, so it was left as it is. "
                f"Give {name} a file of its own. If the two are one target, add the line `target {name}` to {path}."
            )
        if not self.update:
            return
        # Without them, the faults of the imported kernels would look fixed.
        if missing := sorted(set(baseline.imports) - set(_module_names(imports))):
            raise TorchparityError(
                f"{path} was made with --import {missing[0]}, so it was left as it is. "
                f"Add that option, or delete the line `import {missing[0]}` if the target no longer needs it."
            )
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise TorchparityError(f"Cannot write {path}: {folder} is not a folder that can be written.")

    def _read(self, path: Path) -> Baseline:
        if not (path.exists() or self.update):
            raise TorchparityError(f"There is no baseline {path}. Add --update-baseline to write it.")
        baseline = parse_baseline(read_text(path), str(path)) if path.exists() else Baseline()
        return baseline if baseline.entries or baseline.heading else replace(baseline, heading=HEADING)

    def mark(self, results: Results) -> None:
        """Only tell known findings from new ones, as for a run that was cut short."""
        results.strict = self.strict
        if self.baseline is not None and results.baseline is None:
            comparison = Comparison(self._read(self.baseline), results, Scope())
            results.findings = list(map(comparison.marked, results.findings))
            results.baseline = BaselineOutcome(str(self.baseline))

    def apply(
        self,
        results: Results,
        configuration: Mapping[str, Any],
        rerun: Rerun | None = None,
        shards: Iterable[Results] = (),
    ) -> None:
        """Mark the known findings of `results` in place, and update the file if asked to and the run is complete.

        `configuration` has the run's settings by name. `merge` has no `rerun`, and gives the shards' own results.
        """
        results.strict = self.strict
        self.validate(results.target, configuration["imports"])
        if self.baseline is None:
            return
        dtypes, large, world_size = (configuration[name] for name in ("dtypes", "large", "world_size"))
        scope = Scope(results.effort, results.seed, tuple(dtypes), large, world_size, bool(configuration.get("calls")))
        scope = replace(scope, programs=_programs(configuration))
        comparison = Comparison(self._read(self.baseline), results, scope)
        if rerun and results.complete:
            comparison.settle_doubts(rerun, self.update)
        results.baseline, results.findings = comparison.conclude(str(self.baseline))
        comparison.adopt(results.baseline, shards)
        if self.update and results.complete and (results.checked_anything or results.baseline.lost):
            after = self._update(self.baseline, comparison, results, configuration["imports"], rerun is not None)
            results.findings = list(map(Comparison(after, results, scope).marked, results.findings))

    def _update(
        self, path: Path, comparison: Comparison, results: Results, imports: Iterable[str], can_rerun: bool
    ) -> Baseline:
        outcome = results.baseline
        assert outcome is not None
        self.validate(results.target, imports)  # again, as another run may have written the file since
        before, name = self._read(path), portable_name(results.target, path.resolve().parent)
        is_named = bool(before.targets)
        if not is_named:
            # Only the faults that show can tell that this is its target, and a similar target shares some of them.
            shown = sum(len(run.shown) for run in comparison.operators.values())
            absent = comparison.absent()
            outcome.fixed, outcome.unseen = [], outcome.unseen + outcome.fixed
            if outcome.lost or len(absent.fixed + absent.replaced + absent.not_run) > shown:
                raise TorchparityError(
                    f"{path} names no target, and {name} differs too much from its entries, so it was left as it is. "
                    f"If it is this target's baseline, add the line `target {name}` to it and update again."
                )
            is_named = bool(shown) or not any(isinstance(entry, Fault) for entry in before.entries)
        after = updated(before, comparison, can_rerun, may_remove=bool(before.targets))
        if is_named and not before.targets:
            after = replace(after, targets=(name,), imports=_module_names(imports))
        with explaining_os_errors(f"write {path}", "It is as it was."):
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path.resolve(), format_baseline(after))
        listed = {_without_figures(old) for old in before.entries if isinstance(old, Fault)}
        faults = [new for new in after.entries if isinstance(new, Fault)]
        outcome.added = [format_entry(new) for new in faults if _without_figures(new) not in listed]
        outcome.updated = True
        return after


def _programs(configuration: Mapping[str, Any]) -> str:
    """Their number, and a checksum of the operators that they are grown from."""
    count = configuration.get("programs")
    if configuration.get("minutes") or (count and configuration["shard"] != [1, 1]):
        return SOME_PROGRAMS
    return f"{count}-{configuration['operators'][:6]}" if count else ""


def _module_names(imports: Iterable[str]) -> tuple[str, ...]:
    """A file goes by its module's name."""
    return tuple(sorted({Path(name).name.removesuffix(".py") for name in imports}))


def _without_figures(fault: Fault) -> Fault:
    return replace(fault, found_with=Scope(), extent=None, not_run=False)
