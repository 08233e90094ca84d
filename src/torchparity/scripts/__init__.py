"""A finding as a script."""
