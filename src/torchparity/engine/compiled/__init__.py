"""Checking a compiler, where a graph costs a thousand times what a case does.

In the lane, `plan` picks few graphs and many values, `packing` has them compiled in packs, and `shrinking` spends a
budget on each failure. In the worker, `workshop` keeps what was compiled, and runs it in a fork.
"""
