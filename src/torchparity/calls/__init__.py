"""Operator calls as frozen plain data, and the tensors that are built from them."""
