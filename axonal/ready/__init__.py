"""Whole models that need no options: the network for tables, and the forecaster."""
