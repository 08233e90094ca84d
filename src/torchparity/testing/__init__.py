"""torchparity inside a test suite."""

from torchparity.testing.kernel import assert_implements
from torchparity.testing.suite import operator_tests

__all__ = ["assert_implements", "operator_tests"]
