"""The graph as data: how layers are joined, named and rewritten."""
