"""The output folder: `results.json` and the scripts. Nothing else in it is touched."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torchparity.errors import TorchparityError
from torchparity.files import write_atomically
from torchparity.results import Finding, Results

FORMAT = 1


def _finding_document(finding: Finding) -> dict[str, Any]:
    """The script and its attachments are files of their own."""
    document = {key: value for key, value in vars(finding).items() if key != "script"}
    return document | {"attachments": list(attachment_paths(finding))}


def attachment_paths(finding: Finding) -> dict[str, str]:
    return {finding.repro.removesuffix(".py") + suffix: text for suffix, text in finding.attachments.items()}


def to_document(results: Results) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "target": results.target,
        "torch": results.torch,
        "seed": results.seed,
        "effort": results.effort,
        "seconds": round(results.seconds, 1),
        "complete": results.complete,
        "ops": {op: vars(counts) for op, counts in results.ops.items()},
        "findings": [_finding_document(finding) for finding in results.findings],
        "reference_faults": [asdict(fault) for fault in results.reference_faults],
        "internal_errors": results.internal_errors,
    }


class OutputFolder:
    def __init__(self, path: Path) -> None:
        """Fails now, and not after the run, if the folder can't be used."""
        self.path = path
        self.results_path = path / "results.json"
        try:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
            foreign = self.results_path.exists() and not self._is_ours(self.results_path.read_bytes())
            if (path / "repros").exists():
                tempfile.TemporaryFile(dir=path / "repros").close()
        except OSError as error:
            raise self._unwritable(error) from None
        if foreign:
            raise TorchparityError(
                f"{self.results_path} was not written by torchparity. Move it, or choose another --out."
            )

    @staticmethod
    def _is_ours(content: bytes) -> bool:
        try:
            return {"format", "target", "torch"}.issubset(json.loads(content).keys())
        except (ValueError, AttributeError):
            return content.lstrip(b"{ \n").startswith(b'"format"') or not content

    def _unwritable(self, error: OSError) -> TorchparityError:
        cause = "a file is in the way" if isinstance(error, FileExistsError | NotADirectoryError) else error.strerror
        return TorchparityError(f"Cannot write to the output folder {self.path}: {cause}. Choose another with --out.")

    def write_script(self, finding: Finding) -> None:
        try:
            (self.path / finding.repro).parent.mkdir(exist_ok=True)
            for name, text in {finding.repro: finding.script, **attachment_paths(finding)}.items():
                write_atomically(self.path / name, text)
        except OSError as error:
            raise self._unwritable(error) from None

    def write_results(self, results: Results) -> None:
        try:
            write_atomically(self.results_path, json.dumps(to_document(results), indent=1) + "\n")
        except OSError as error:
            raise self._unwritable(error) from None
