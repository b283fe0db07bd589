"""Devices and their memory, and why one may be missing."""
