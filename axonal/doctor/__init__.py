"""`axonal doctor`: why JAX does not see a device, and what to do about it.

`machine` gathers facts without JAX, `probe` tries JAX in a subprocess, `findings` turns both into
diagnoses, and `report` puts them together. Only the subprocess imports JAX.
"""
