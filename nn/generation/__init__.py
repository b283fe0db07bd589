"""Continuing sequences of ids, with a cache that is derived from the graph."""
