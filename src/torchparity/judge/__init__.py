"""Observing a call, and deciding whether two observations differ by more than PyTorch allows."""
