"""The checks of data before the first step, which `fit`, `evaluate` and `search` share."""
