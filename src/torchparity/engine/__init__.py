"""Planning cases, running them in disposable processes, and turning failures into findings."""
