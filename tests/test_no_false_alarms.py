import pytest
from conftest import BACKENDS, torchparity

from torchparity.calls.signature import signature

pytestmark = pytest.mark.xdist_group("sweeps")

OPEN_RESULTS = """
sum.dim_IntList mean.dim cumsum.default prod.dim_int mm.default dot.default var.correction _softmax.default
native_layer_norm.default gelu.default gelu_.default index_add.default index_put_.default index_copy.default scatter.src
put.default sort.default topk.values median.dim mode.default kthvalue.default _linalg_svd.default _linalg_eigh.default
linalg_qr.default empty_like.default resize_.default uniform_.default bernoulli.default randperm.default
native_dropout.default
""".split()


@pytest.fixture(scope="module")
def swept(catalogue):
    """Every core overload, one of each family, and a sample of the other forms, which share their kernels."""
    writing_last = sorted(catalogue.ops, key=lambda op: any(p.written for p in signature(op).parameters))
    one_of_each = {facts["family"]: op for op in reversed(writing_last) if (facts := catalogue.ops[op])["tensors"]}
    core = [op for op, facts in catalogue.ops.items() if facts["core"]]
    return sorted({*core, *one_of_each.values(), *writing_last[::24]})


@pytest.fixture(scope="module")
def sweep(swept, tmp_path_factory):
    """The legal backend runs the CPU's kernels for whatever it doesn't change, so this checks `cpu` as well."""
    options = "--op", ",".join(swept), "--effort", "quick", "--strict"
    return torchparity("check", f"{BACKENDS}/legal.py:run", *options, cwd=tmp_path_factory.mktemp("all"))


def test_a_backend_that_differs_only_legally_has_no_finding(sweep):
    assert sweep.findings == []
    assert sweep.status == 0


def test_most_of_aten_is_compared(sweep, swept, catalogue):
    compared = [catalogue.ops[op] for op, counts in sweep.results["ops"].items() if counts["compared"]]
    assert sum(facts["tensors"] for facts in catalogue.ops.values()) >= 2250
    assert len(compared) >= 0.97 * len(swept)
    assert sum(facts["core"] for facts in compared) == 193


@pytest.mark.parametrize(("dtype", "start"), [("float32", 0), ("float16", 1)])
def test_nor_has_it_one_under_pairs_of_variations_or_at_real_sizes(check, dtype, start):
    ops = ",".join(f"aten.{name}" for name in OPEN_RESULTS[start::2])
    run = check(f"{BACKENDS}/legal.py:run", "--op", ops, "--dtype", dtype, "--strict")
    assert run.findings == []
    assert run.status == 0


def test_the_cpus_own_crash_is_listed_apart(check):
    run = check("cpu", "--op", "aten.remainder.int")
    assert (run.status, run.findings) == (0, [])
    assert [(fault["op"], fault["kind"]) for fault in run.results["reference_faults"]] == [
        ("aten.remainder.int", "crash")
    ]
