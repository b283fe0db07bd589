"""From typed columns to encoded arrays."""
