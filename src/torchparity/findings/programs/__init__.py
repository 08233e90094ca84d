"""Shrinking a failing program: first its graph, then its inputs."""
