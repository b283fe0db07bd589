"""Many models at once: `search`, and the study that it gives."""
