"""The output folder: `results.json`, the reports and the scripts. Nothing else in it is touched."""

import json
import logging
import re
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torchparity.errors import TorchparityError
from torchparity.files import write_atomically
from torchparity.reports.decoding import decode
from torchparity.reports.html import render_html
from torchparity.reports.junit import render_junit
from torchparity.reports.markdown import render_markdown
from torchparity.reports.wording import MARK
from torchparity.results import KINDS, SEVERITIES, Finding, Results

FORMAT = 1
# A folder may come from another machine. What it names is read, and written again by `merge`, so it must stay inside.
_SCRIPT_PATH = re.compile(r"repros/\w[\w.+-]*")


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
        "set_apart": results.set_apart,
        "strict": results.strict,
        "baseline": asdict(results.baseline) if results.baseline else None,
    }


def read_results(folder: Path) -> Results:
    """What a run wrote to `folder`, scripts and attachments included."""
    path = folder if folder.is_file() else folder / "results.json"
    try:
        return _from_document(json.loads(path.read_bytes()), path)
    except (FileNotFoundError, NotADirectoryError):
        lack = "has no results.json" if folder.is_dir() else "does not exist"
        raise TorchparityError(f"{folder} {lack}. Give a folder that `torchparity check --out` wrote.") from None
    except OSError as error:
        raise TorchparityError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise TorchparityError(f"{path} is damaged: {error}.") from None


def _from_document(document: Any, path: Path) -> Results:
    if not isinstance(document, dict) or type(document.get("format")) is not int:
        raise TorchparityError(f"{path} was not written by torchparity.")
    if document["format"] != FORMAT:
        raise TorchparityError(
            f"{path} has format {document['format']}, and this torchparity reads format {FORMAT}. Upgrade it."
        )
    if "rules" in document and "ops" not in document:
        raise TorchparityError(f"{path} holds sharding rules, and not the results of a check.")
    entries = decode(list[dict[str, Any]], document.get("findings"), "findings")
    results: Results = decode(Results, document | {"findings": [entry | {"attachments": {}} for entry in entries]})
    for number, (finding, entry) in enumerate(zip(results.findings, entries)):
        if finding.kind not in KINDS or finding.severity not in SEVERITIES:
            raise ValueError(f"findings[{number}] is a {finding.kind!r} {finding.severity!r}, and there is none such")
        names = decode(list[str], entry.get("attachments", []), f"findings[{number}].attachments")
        stem = finding.repro.removesuffix(".py")
        attachments = {name.removeprefix(stem): _read_script(path, name) for name in names}
        results.findings[number] = replace(finding, script=_read_script(path, finding.repro), attachments=attachments)
    return results


def _read_script(results_path: Path, name: str) -> str:
    if not _SCRIPT_PATH.fullmatch(name):
        raise ValueError(f"it names {name!r}, which is not a file in repros/")
    try:
        return (results_path.parent / name).read_bytes().decode(errors="replace")
    except OSError as error:
        raise TorchparityError(
            f"Cannot read {name}, which {results_path} names: {error.strerror}. Copy the whole folder."
        ) from None


def is_users_file(path: Path) -> bool:
    """Whether something other than a report of ours has this name."""
    if not path.is_file():
        return path.is_symlink() or path.exists()
    try:
        with path.open("rb") as file:
            return MARK.encode() not in file.read(200)
    except OSError:
        return True


class OutputFolder:
    def __init__(self, path: Path) -> None:
        """Fails now, and not after the run, if the folder can't be used."""
        self.path = path
        self.results_path = path / "results.json"
        self._left_alone: set[Path] = set()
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
            self._write_report("report.html", render_html({results.target: results}))
            self._write_report("junit.xml", render_junit(results))
            self._write_report("summary.md", render_markdown(results))
        except OSError as error:
            raise self._unwritable(error) from None

    def _write_report(self, name: str, text: str) -> None:
        path = self.path / name
        if not is_users_file(path):
            write_atomically(path, text)
        elif path not in self._left_alone:
            self._left_alone.add(path)
            logging.getLogger("torchparity").warning("%s is not torchparity's, so that report was not written.", path)
