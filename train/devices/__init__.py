"""Where a run's state and data live, and how its hosts keep in step."""
