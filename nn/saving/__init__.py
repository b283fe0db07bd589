"""Model files, weights from other frameworks, and export."""
