"""torchparity inside a test suite."""

from torchparity.testing.kernel import assert_implements, assert_matches
from torchparity.testing.suite import operator_tests

__all__ = ["assert_implements", "assert_matches", "operator_tests"]
