"""What decides whether a run fails: its baseline, and whether warnings count."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchparity.baselines.comparison import Comparison, Rerun
from torchparity.baselines.entries import Baseline, Fault, Scope
from torchparity.baselines.syntax import HEADING, format_baseline, format_entry, parse_baseline
from torchparity.errors import TorchparityError
from torchparity.files import write_atomically
from torchparity.reports.folder import read_results
from torchparity.results import BaselineOutcome, Results
from torchparity.text_files import read_edited_text


def discoveries_in(folders: Iterable[Path]) -> set[str]:
    """Telling a discovery takes the target, which the shards had and `merge` lacks."""
    found: set[str] = set()
    for folder in folders:
        with suppress(TorchparityError):  # then its discoveries count as new
            found.update(finding.id for finding in read_results(folder).findings if finding.discovered)
    return found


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

    def mark(self, results: Results) -> None:
        """Only tell known findings from new ones, as for a run that was cut short."""
        results.strict = self.strict
        if self.baseline is not None and results.baseline is None:
            results.findings = list(
                map(Comparison(self._read(self.baseline), results, Scope()).marked, results.findings)
            )
            results.baseline = BaselineOutcome(str(self.baseline))

    def apply(
        self,
        results: Results,
        configuration: Mapping[str, Any],
        rerun: Rerun | None = None,
        discovered: Collection[str] = (),
    ) -> None:
        """Mark the known findings of `results` in place, and update the file if asked to and the run is complete.

        `configuration` has the run's settings by name. Without `rerun`, only the findings whose ids are in
        `discovered` count as discoveries.
        """
        results.strict = self.strict
        if self.baseline is None:
            return
        scope = Scope(
            results.effort,
            results.seed,
            tuple(configuration["dtypes"]),
            configuration["large"],
            configuration["world_size"],
            bool(configuration.get("calls")),
        )
        comparison = Comparison(self._read(self.baseline), results, scope)
        results.findings = [comparison.marked(finding) for finding in results.findings]
        outcome = results.baseline = BaselineOutcome(str(self.baseline), lost=comparison.lost())
        suspects = [] if self.update or self.strict else results.failures
        if rerun and results.complete:
            comparison.settle_doubts(rerun, suspects)
        excused = {found.id for found in suspects if found.id in discovered or comparison.is_discovery(found)}
        results.findings = [
            replace(found, known=True, discovered=True) if found.id in excused else found for found in results.findings
        ]
        fixed, unseen = comparison.fixed_and_unseen()
        outcome.fixed, outcome.unseen = list(map(format_entry, fixed)), list(map(format_entry, unseen))
        if self.update and results.complete and (results.checked_anything or outcome.lost):
            # Read again: during a rerun, another shard may have written it.
            before = self._read(self.baseline)
            after = Comparison(before, results, scope).updated(fixed)
            self._write(self.baseline, after)
            listed = set(before.entries)
            outcome.added = [format_entry(new) for new in after.entries if isinstance(new, Fault) and new not in listed]
            outcome.updated = True
            results.findings = list(map(Comparison(after, results, scope).marked, results.findings))

    @staticmethod
    def _write(path: Path, baseline: Baseline) -> None:
        try:
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path.resolve(), format_baseline(baseline))
        except OSError as error:
            raise TorchparityError(f"Cannot write {path}: {error.strerror}. It is as it was.") from None
