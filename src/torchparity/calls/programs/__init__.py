"""Programs of several operators as data, with their edits and their source."""
