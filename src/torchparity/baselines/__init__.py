"""Baselines: the faults that a team knows of, so that only new ones fail a run. Plain data, without torch."""
