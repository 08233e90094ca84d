"""One self-contained page for one run, or for several side by side. `page/` holds its markup, style and script."""

import base64
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

from torchparity.reports.changes import Change, Trend, changes_between, changes_since_the_baseline
from torchparity.reports.dtypes import dtypes_by_finding, in_order
from torchparity.reports.wording import MARK, caveat, count_causes, extent, headline, not_checked
from torchparity.results import Counts, Finding, Results

_PARTS = Path(__file__).with_name("page")
# They become one script, and each uses only those before it.
_SCRIPTS = ("dom", "data", "filters", "findings", "map", "page")
# A compiler's generated code can run to megabytes. The folder has all of it.
_LONGEST_ATTACHMENT = 20_000
_SHOWN = """
    id op ops kind severity cause through call expected trigger in_model cases stage stderr sites as_recorded known
    discovered reason repro script sides first_differing
""".split()


def render_html(runs: Mapping[str, Results]) -> str:
    """`runs` maps a label to each run. The last is compared with each of the others, or else with its baseline."""
    *earlier, last = runs.values()
    failing = [dtypes_by_finding(results) for results in runs.values()]
    seen = [dtype for results in runs.values() for counts in results.ops.values() for dtype in counts.dtypes]
    dtypes = in_order([*seen, *(dtype for by_id in failing for names in by_id.values() for dtype in names)])
    comparisons = [changes_between(before, last) for before in earlier]
    comparisons += [changes_since_the_baseline(last)] if last.baseline and not earlier else []
    data = {
        "dtypes": dtypes,
        "trends": list(Trend),
        "runs": [_run(label, results, dtypes, by_id) for (label, results), by_id in zip(runs.items(), failing)],
        "comparisons": [list(map(Change._asdict, changes)) for changes in comparisons],
    }
    page, style = ((_PARTS / f"report.{suffix}").read_text("utf-8") for suffix in ("html", "css"))
    script = "\n".join(['"use strict";', *((_PARTS / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)])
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


def _run(label: str, results: Results, dtypes: list[str], failing: dict[str, list[str]]) -> dict[str, Any]:
    about = [extent(results), f"torch {results.torch}", f"effort {results.effort}", f"seed {results.seed}"]
    return {
        "label": label,
        "about": " · ".join(about if label == results.target else [results.target, *about]),
        "headline": headline(results),
        "causes": count_causes(results.findings),
        "failed": results.failed,
        "caveat": caveat(results),
        "notChecked": [f"{amount}: {reason}" for amount, reason in not_checked(results)],
        "ops": {op: _operator(counts, dtypes) for op, counts in results.ops.items()},
        "findings": [_finding(finding) | {"dtypes": failing[finding.id]} for finding in results.findings],
        "unseen": results.baseline.unseen if results.baseline else [],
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
    shown = {name: getattr(finding, name) for name in _SHOWN}
    return shown | {
        "actual": finding.actual_and_error,
        "attachments": attachments,
        "isProgram": finding.is_of_a_program,
    }
