"""From files and dataframes to fragments of raw columns."""
