"""`Forecaster`, and the steps by which it gets from a table to calibrated forecasts."""
