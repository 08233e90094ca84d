"""Hypothesis strategies for tensors in every layout."""

from hypothesis import strategies as st

from torchparity.calls.dtypes import COMMON, DTYPES
from torchparity.calls.tensor_spec import TensorSpec, dense_strides


@st.composite
def tensor_specs(draw, dtypes=COMMON, least_size=0):
    dtype = draw(st.sampled_from(dtypes))
    facts = DTYPES[dtype]
    shape = tuple(draw(st.lists(st.integers(least_size, 4), max_size=4)))
    numbers = {
        "bool": st.booleans(),
        "int": st.integers(int(facts.lowest), int(facts.highest)) if facts.kind == "int" else None,
        "float": st.floats(),
        "complex": st.builds(complex, st.floats(width=32), st.floats(width=32)),
    }[facts.kind]
    spec = TensorSpec.of(draw(st.lists(numbers, min_size=1, max_size=9)), dtype, shape)
    order = draw(st.permutations(range(len(shape))))
    strides = dense_strides(shape, order, draw(st.integers(1, 2)), draw(st.integers(0, 2)))
    strides = tuple(0 if draw(st.integers(0, 5)) == 0 else stride for stride in strides)
    return spec.with_strides(strides)._replace(
        offset=draw(st.integers(0, 3)),
        spare=draw(st.integers(0, 2)),
        conj=facts.kind == "complex" and draw(st.booleans()),
        neg=facts.eps > 0 and draw(st.booleans()),
    )
