"""Which cases an effort buys."""
