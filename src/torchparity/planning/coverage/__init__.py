"""The part of a plan that is a guarantee and not a draw: every pair of levels, and every dimension at real sizes."""
