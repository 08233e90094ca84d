"""Judging a program at its outputs, by how far legal changes in each of its calls move them."""
