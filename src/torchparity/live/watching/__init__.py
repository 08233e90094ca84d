"""Repeating each operator of a running program on the other side, with its real inputs."""
