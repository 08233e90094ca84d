"""The output folder: `results.json`, the reports and the scripts. Nothing of the user's in it is touched."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from torchparity.errors import TorchparityError
from torchparity.files import explaining_os_errors, lock, parse_json, write_atomically
from torchparity.reports.decoding import checked_finding, decode, script_path
from torchparity.reports.html import render_html
from torchparity.reports.junit import render_junit
from torchparity.reports.markdown import render_markdown
from torchparity.reports.wording import MARK
from torchparity.results import Finding, Results

FORMAT = 1
RESULTS, JOURNAL, PREVIOUS_RUN = "results.json", "journal.jsonl", "previous-run"
_LOCK = ".torchparity.lock"
_REPORTS = {
    "report.html": lambda results: render_html({results.target: results}),
    "junit.xml": render_junit,
    "summary.md": render_markdown,
}
_log = logging.getLogger("torchparity")


def _finding_document(finding: Finding) -> dict[str, Any]:
    """The script and its attachments are files of their own."""
    document = {key: value for key, value in vars(finding).items() if key != "script"}
    return document | {"attachments": list(attachment_paths(finding))}


def attachment_paths(finding: Finding) -> dict[str, str]:
    return {finding.repro.removesuffix(".py") + suffix: text for suffix, text in finding.attachments.items()}


def to_document(results: Results) -> dict[str, Any]:
    records = {
        "seconds": round(results.seconds, 1),
        "ops": {op: vars(counts) for op, counts in results.ops.items()},
        "findings": list(map(_finding_document, results.findings)),
        "causes": [
            {"cause": name, "findings": [found.id for found in alike]} for name, alike in results.causes.items()
        ],
        "reference_faults": list(map(asdict, results.reference_faults)),
        "programs": vars(results.programs) if results.programs else None,
        "baseline": asdict(results.baseline) if results.baseline else None,
    }
    return {"format": FORMAT} | vars(results) | records


def read_results(folder: Path) -> Results:
    """What a run wrote to `folder`, scripts and attachments included."""
    path = folder if folder.is_file() else folder / RESULTS
    if not os.path.exists(path):
        lack = "has no results.json" if folder.is_dir() else "does not exist"
        raise TorchparityError(f"{folder} {lack}. Give a folder that `torchparity check --out` wrote.")
    try:
        with explaining_os_errors(f"read {path}"):
            return _from_document(parse_json(path.read_bytes()), path)
    except ValueError as error:
        raise TorchparityError(f"{path} is damaged: {error}.") from None


def _from_document(document: Any, path: Path) -> Results:
    if not isinstance(document, dict) or type(document.get("format")) is not int:
        raise TorchparityError(f"{path} was not written by torchparity.")
    if document["format"] != FORMAT:
        raise TorchparityError(f"{path} has format {document['format']}. This torchparity reads {FORMAT}: upgrade it.")
    if "rules" in document and "ops" not in document:
        raise TorchparityError(f"{path} holds sharding rules, and not the results of a check.")
    entries = decode(list[dict[str, Any]], document.get("findings"), "findings")
    results: Results = decode(Results, document | {"findings": [entry | {"attachments": {}} for entry in entries]})
    for number, (finding, entry) in enumerate(zip(map(checked_finding, results.findings), entries)):
        names = decode(list[str], entry.get("attachments", []), f"findings[{number}].attachments")
        stem = finding.repro.removesuffix(".py")
        attachments = {name.removeprefix(stem): _read_script(path, name) for name in names}
        results.findings[number] = replace(finding, script=_read_script(path, finding.repro), attachments=attachments)
    return results


def _read_script(results_path: Path, name: str) -> str:
    with explaining_os_errors(f"read {name}, which {results_path} names", "Copy the whole folder."):
        return (results_path.parent / script_path(name)).read_bytes().decode(errors="replace")


def is_users_file(path: Path) -> bool:
    """Whether something other than a report of ours has this name."""
    if not path.is_file():
        return path.is_symlink() or path.exists()
    try:
        with path.open("rb") as file:
            return MARK.encode() not in file.read(200)
    except OSError:
        return True


def _require_ours(results_path: Path) -> None:
    """Raise if a results.json that is not ours would be replaced. A damaged one of ours may be."""
    content = results_path.read_bytes() if results_path.exists() else b""
    try:
        is_ours = {"format", "target", "torch"}.issubset(parse_json(content).keys())
    except (ValueError, AttributeError):
        is_ours = content.lstrip(b"{ \n").startswith(b'"format"') or not content
    if not is_ours:
        raise TorchparityError(f"{results_path} was not written by torchparity. Move it, or choose another --out.")


def _scripts_named_in(results_path: Path) -> Iterator[str]:
    with suppress(ValueError):  # damaged, or the results of `sharding`
        document = decode(dict, parse_json(results_path.read_bytes()))
        for finding in decode(list[dict[str, Any]], document.get("findings")):
            names = [decode(str, finding.get("repro")), *decode(list[str], finding.get("attachments", []))]
            yield from map(script_path, names)


class OutputFolder:
    """The folder that one run writes to. Enter it before anything else that may fail.

    Entering locks the folder, and takes the last run's verdict away: its reports are deleted, and its results.json
    moves to `PREVIOUS_RUN`, with copies of its scripts. So however this run ends, no old "passed" stands for it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._left_alone: set[Path] = set()
        self._has_moved_results = False
        with self._writing():
            path.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        with self._writing(), ExitStack() as stack:
            try:
                stack.enter_context(lock(self.path / _LOCK))
            except BlockingIOError:
                raise TorchparityError(
                    f"Another run is using the output folder {self.path}. Wait for it, or choose another with --out."
                ) from None
            self._clear_verdict()
            for folder in (self.path, self.path / "repros"):
                if folder.exists():
                    tempfile.TemporaryFile(dir=folder).close()
            self._lock = stack.pop_all()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            self.say_where_results_went()
        self._lock.close()

    def _clear_verdict(self) -> None:
        for name in _REPORTS:
            if not is_users_file(self.path / name):
                self.remove(name)
        if not (self.path / RESULTS).exists():
            return
        previous = self.path / PREVIOUS_RUN
        _require_ours(self.path / RESULTS)
        _require_ours(previous / RESULTS)
        self.move(RESULTS, previous)
        self._has_moved_results = True
        for name in _scripts_named_in(previous / RESULTS):
            (previous / name).parent.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):  # the user deleted it
                shutil.copy(self.path / name, previous / name)

    def say_where_results_went(self) -> None:
        """For a run that ends with no results of its own."""
        if self._has_moved_results and not (self.path / RESULTS).exists():
            _log.warning("The last run's results are now in %s.", self.path / PREVIOUS_RUN)

    def move(self, name: str, folder: Path) -> None:
        with self._writing():
            folder.mkdir(exist_ok=True)
            (self.path / name).replace(folder / name)

    def remove(self, name: str) -> None:
        with self._writing():
            (self.path / name).unlink(missing_ok=True)

    def write_script(self, finding: Finding) -> None:
        with self._writing():
            (self.path / finding.repro).parent.mkdir(exist_ok=True)
            for name, text in {finding.repro: finding.script, **attachment_paths(finding)}.items():
                write_atomically(self.path / name, text)

    def write_document(self, document: dict[str, Any]) -> None:
        """Write results.json alone."""
        with self._writing():
            write_atomically(self.path / RESULTS, json.dumps(document, indent=1) + "\n")

    def write_private(self, name: str, content: bytes) -> None:
        """A file that only its owner can read."""
        with self._writing():
            (self.path / name).unlink(missing_ok=True)
            (self.path / name).touch(0o600)
            (self.path / name).write_bytes(content)

    def write_results(self, results: Results) -> None:
        """Write results.json and the reports."""
        self.write_document(to_document(results))
        for name, render in _REPORTS.items():
            path = self.path / name
            if not is_users_file(path):
                with self._writing():
                    write_atomically(path, render(results))
            elif path not in self._left_alone:
                self._left_alone.add(path)
                _log.warning("%s is not torchparity's, so that report was not written.", path)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_blocked = isinstance(error, FileExistsError | NotADirectoryError)
            cause = f"a file is in the way of {error.filename}" if is_blocked else error.strerror
            raise TorchparityError(
                f"Cannot write to the output folder {self.path}: {cause}. Choose another with --out."
            ) from None
