"""One self-contained page for one run, or for several side by side. `page/` holds its markup, style and script."""

import base64
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from string import Template
from typing import Any

from torchparity.calls.dtypes import COMMON, RARE
from torchparity.reports.wording import MARK, caveat, extent, headline, not_checked
from torchparity.results import Counts, Finding, Results

_PARTS = Path(__file__).with_name("page")
# A compiler's generated code can run to megabytes. The folder has all of it.
_LONGEST_ATTACHMENT = 20_000


def render_html(runs: Mapping[str, Results]) -> str:
    """`runs` maps a label to each run."""
    seen = {dtype for results in runs.values() for counts in results.ops.values() for dtype in counts.dtypes}
    dtypes = [dtype for dtype in (*COMMON, *RARE) if dtype in seen] + sorted(seen - {*COMMON, *RARE})
    data = {"dtypes": dtypes, "runs": [_run(label, results, dtypes) for label, results in runs.items()]}
    page, style, script = ((_PARTS / f"report.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js"))
    return Template(page).substitute(
        mark=MARK,
        style=style,
        style_digest=_digest(style),
        script=script,
        script_digest=_digest(script),
        # Without a "<", nothing in the data can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _digest(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _run(label: str, results: Results, dtypes: list[str]) -> dict[str, Any]:
    return {
        "label": label,
        "about": f"{extent(results)} · torch {results.torch} · effort {results.effort} · seed {results.seed}",
        "headline": headline(results),
        "failed": results.failed,
        "caveat": caveat(results),
        "notChecked": [f"{amount}: {reason}" for amount, reason in not_checked(results)],
        "ops": {op: _operator(counts, dtypes) for op, counts in results.ops.items()},
        "findings": list(map(_finding, results.findings)),
        "baseline": asdict(results.baseline) if results.baseline else None,
        "referenceFaults": [f"{fault.op}: {fault.summary}\n    {fault.call}" for fault in results.reference_faults],
        "setApart": [f"{op}: {why}" for op, why in results.set_apart.items()],
        "internalErrors": [f"{op}\n{trace}" for op, trace in results.internal_errors.items()],
    }


def _operator(counts: Counts, dtypes: list[str]) -> dict[str, Any]:
    tallies = (counts.dtypes.get(dtype) for dtype in dtypes)
    return {
        "checked": counts.checked,
        "counts": [counts.passed, counts.failed, counts.unsupported],
        "cells": [[tally["passed"], tally["failed"], tally["unsupported"]] if tally else None for tally in tallies],
        "notChecked": counts.not_checked,
    }


def _finding(finding: Finding) -> dict[str, Any]:
    attachments = {
        suffix: text if len(text) <= _LONGEST_ATTACHMENT else f"{text[:_LONGEST_ATTACHMENT]}\n… cut short"
        for suffix, text in finding.attachments.items()
    }
    shown = {key: value for key, value in vars(finding).items() if key not in ("summary", "traits", "example_traits")}
    return shown | {"attachments": attachments}
