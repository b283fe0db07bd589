"""Time series, as sliding windows."""
