"""One operator, from its plan to its findings."""
