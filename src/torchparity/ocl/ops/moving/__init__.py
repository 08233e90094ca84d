"""The operators that copy, select, index and order elements."""
