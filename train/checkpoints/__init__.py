"""Checkpoints: their folders on disk, their contents, and resuming from them."""
