"""Running a function on both devices, on tensors of drawn layouts."""

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import torchparity.ocl  # noqa: F401

seeds = st.integers(0, 2**31)


def examples(count):
    return settings(
        max_examples=count, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


@pytest.fixture(autouse=True)
def without_the_fallback(monkeypatch):
    monkeypatch.setenv("TORCHPARITY_OCL_FALLBACK", "error")


def laid_out(values):
    """The values on both sides, in a random order of dimensions, perhaps stepped, after an offset."""
    strides, stride = [0] * values.dim(), 1 + int(torch.rand(()) < 0.25)
    for dim in torch.randperm(values.dim()).tolist() if torch.rand(()) < 0.4 else reversed(range(values.dim())):
        strides[dim], stride = stride, stride * max(values.shape[dim], 1)
    offset = int(torch.randint(4, ()))
    storage = torch.ones(offset + stride + 3, dtype=values.dtype)
    storage.as_strided(values.shape, strides, offset).copy_(values)
    return [side.as_strided(values.shape, strides, offset) for side in (storage, storage.to("ocl"))]


def numbers(shape, dtype, high=4):
    return torch.randint(high, tuple(shape)).to(dtype)


def agree(function, *tensors, tolerance=0):
    """The results, and afterwards every storage, whole."""
    host, device = zip(*map(laid_out, tensors))
    expected, actual = function(*host), function(*device)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_device=False)
    for ours, theirs in zip(device, host):
        count = theirs.untyped_storage().nbytes() // theirs.element_size()
        whole = [side.as_strided((count,), (1,), 0).cpu() for side in (ours, theirs)]
        torch.testing.assert_close(*whole, rtol=tolerance, atol=tolerance, equal_nan=True)
