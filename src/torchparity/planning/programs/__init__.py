"""Growing programs at random, for `fuzz`."""
