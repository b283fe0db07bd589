"""Checks that a model gives the same numbers on every backend and under every policy."""
