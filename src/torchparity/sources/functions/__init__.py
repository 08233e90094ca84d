"""A user's function and its example calls, as workers need them. This runs in the user's process."""
