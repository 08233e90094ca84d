"""Following the operator calls of a user's program, as `record` and `watch` both do."""
