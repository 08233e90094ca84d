"""Compilers as targets, one short file each. `engine/compiled` is what makes checking them cheap."""
