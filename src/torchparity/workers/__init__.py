"""The processes in which operators run: sandboxes, ranks, and compiling in packs."""
