"""What decides whether a run fails: its baseline, and whether warnings count."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchparity.baselines.comparison import Comparison, Rerun
from torchparity.baselines.entries import Baseline, Fault, Scope
from torchparity.baselines.syntax import HEADING, format_baseline, format_entry, parse_baseline
from torchparity.baselines.target_names import import_names, require_own_target, target_name
from torchparity.baselines.updating import updated
from torchparity.errors import TorchparityError
from torchparity.files import write_atomically
from torchparity.results import BaselineOutcome, Results
from torchparity.text_files import read_edited_text


@dataclass(frozen=True)
class Gate:
    baseline: Path | None = None
    update: bool = False
    strict: bool = False

    def __post_init__(self) -> None:
        """Fails now, and not after the run, if the baseline can't be used."""
        if self.update and self.baseline is None:
            raise TorchparityError("--update-baseline needs --baseline FILE, to say which file to write.")
        if self.baseline is not None:
            self._read(self.baseline)
        if self.baseline is not None and self.update:
            folder = next(parent for parent in self.baseline.resolve().parents if parent.exists())
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise TorchparityError(f"Cannot write {self.baseline}: {folder} is not a folder that can be written.")

    def _read(self, path: Path) -> Baseline:
        if path.exists():
            baseline = parse_baseline(read_edited_text(path), str(path))
            return baseline if baseline.entries or baseline.heading else replace(baseline, heading=HEADING)
        if not self.update:
            raise TorchparityError(f"There is no baseline {path}. Add --update-baseline to write it.")
        return Baseline(heading=HEADING)

    def require_target(self, target: str, imports: Iterable[str]) -> None:
        """Raises TorchparityError if the baseline is another target's. Call it before the run."""
        if self.baseline is not None:
            require_own_target(self._read(self.baseline), self.baseline, target, imports, self.update)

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
        if self.baseline is None:
            return
        self.require_target(results.target, configuration["imports"])
        scope = Scope(
            results.effort,
            results.seed,
            tuple(configuration["dtypes"]),
            configuration["large"],
            configuration["world_size"],
            bool(configuration.get("calls")),
        )
        comparison = Comparison(self._read(self.baseline), results, scope)
        if rerun and results.complete:
            comparison.settle_doubts(rerun, self.update)
        results.baseline, results.findings = comparison.conclude(str(self.baseline))
        comparison.adopt(results, shards)
        if self.update and results.complete and (results.checked_anything or results.baseline.lost):
            after = self._update(self.baseline, comparison, results, configuration["imports"], rerun is not None)
            results.findings = list(map(Comparison(after, results, scope).marked, results.findings))

    def _update(
        self, path: Path, comparison: Comparison, results: Results, imports: Iterable[str], can_rerun: bool
    ) -> Baseline:
        outcome = results.baseline
        assert outcome is not None
        self.require_target(results.target, imports)  # again, as another run may have written the file since
        before, name = self._read(path), target_name(results.target, path)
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
            after = replace(after, targets=(name,), imports=import_names(imports))
        self._write(path, after)
        listed = {_without_figures(old) for old in before.entries if isinstance(old, Fault)}
        faults = [new for new in after.entries if isinstance(new, Fault)]
        outcome.added = [format_entry(new) for new in faults if _without_figures(new) not in listed]
        outcome.updated = True
        return after

    @staticmethod
    def _write(path: Path, baseline: Baseline) -> None:
        try:
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path.resolve(), format_baseline(baseline))
        except OSError as error:
            raise TorchparityError(f"Cannot write {path}: {error.strerror}. It is as it was.") from None


def _without_figures(fault: Fault) -> Fault:
    return replace(fault, found_with=Scope(), extent=None, not_run=False)
