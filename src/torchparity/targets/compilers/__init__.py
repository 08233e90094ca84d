"""Compilers as targets, one short file each. `workers/packing.py` is what makes checking them cheap."""
