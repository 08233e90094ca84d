"""A whole run: its tasks, the executors that run them, the journal, and merging."""
