"""Results that no target produced, for testing what is done with results."""

from collections import Counter

from torchparity.calls.dtypes import COMMON
from torchparity.results import Counts, Finding, Results

FLIP, ROLL = "aten.flip.default", "aten.roll.default"


def finding(op=FLIP, kind="value", *traits, **fields):
    name = "-".join(["".join(filter(str.isalnum, op + "".join(traits))), kind, *fields.get("dtypes", ())])
    usual = {
        "id": name,
        "ops": (op,),
        "cause": name,
        "severity": "error",
        "summary": "it differs",
        "repro": f"repros/{name}.py",
        "call": "flip(x)",
        "expected": "1.0",
        "actual": "2.0",
        "trigger": f"needs {', '.join(traits)}",
        "script": f"print({name!r})\n",
    }
    return Finding(op=op, kind=kind, traits=traits, **usual | fields)


def counts(failed=0, lacking=()):
    dtypes = {dtype: Counter({"unsupported" if dtype in lacking else "passed": 10}) for dtype in COMMON}
    dtypes["float32"].update({"failed": failed} if failed else {})
    passed, unsupported = 10 * (len(COMMON) - len(lacking)), 10 * len(lacking)
    reasons = Counter({"the target does not implement it": unsupported} if lacking else {})
    return Counts(passed + failed + unsupported, passed, failed, unsupported, 0, passed, reasons, dtypes)


def results(*findings, ops=(FLIP, ROLL), seed=0, effort="normal", target="mine", **fields):
    failed = Counter(found.op for found in findings)
    table = ops if isinstance(ops, dict) else {op: counts(failed[op]) for op in ops}
    return Results(target, "2.13.0", seed, effort, ops=table, findings=list(findings), **{"complete": True} | fields)
