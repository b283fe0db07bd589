"""Handlers, and the events that they see."""
