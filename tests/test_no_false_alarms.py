import pytest
from conftest import BACKENDS, torchparity

pytestmark = pytest.mark.xdist_group("sweeps")

OPEN_RESULTS = """
sum mean cumsum prod mm dot var softmax layer_norm gelu index_add index_put index_copy scatter put sort topk median mode
kthvalue linalg.svd linalg.eigh linalg.qr empty_like resize_ uniform bernoulli randperm native_dropout
""".split()


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The legal backend runs the CPU's kernels for whatever it doesn't change, so this checks `cpu` as well."""
    return torchparity(
        "check", f"{BACKENDS}/legal.py:run", "--effort", "quick", "--strict", cwd=tmp_path_factory.mktemp("all")
    )


def test_a_backend_that_differs_only_legally_has_no_finding(sweep):
    assert sweep.findings == []
    assert sweep.status == 0


def test_most_of_aten_is_compared(sweep, catalogue):
    compared = [catalogue.ops[op] for op, counts in sweep.results["ops"].items() if counts["compared"]]
    assert sum(facts["tensors"] for facts in compared) >= 2200
    assert sum(facts["core"] for facts in compared) == 193


def test_nor_has_it_one_under_pairs_of_variations(check):
    run = check(f"{BACKENDS}/legal.py:run", "--op", ",".join(OPEN_RESULTS), "--strict")
    assert run.findings == []
    assert run.status == 0


def test_the_cpus_own_crash_is_listed_apart(check):
    run = check("cpu", "--op", "aten.remainder.int")
    assert (run.status, run.findings) == (0, [])
    assert [(fault["op"], fault["kind"]) for fault in run.results["reference_faults"]] == [
        ("aten.remainder.int", "crash")
    ]
