"""Handlers, and the events that they see."""

from axonal.train.events.event import Event
from axonal.train.events.handler import Handler, on

__all__ = ["Event", "Handler", "on"]
