"""Rewrites of a model and its weights."""
