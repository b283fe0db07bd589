"""Axonal: neural-network training on JAX, with one precision policy that is proved before it runs.

Import its three parts with `from axonal import data, nn, train`.
"""

from axonal.errors import (
    AxonalError,
    AxonalWarning,
    CheckpointError,
    ConfigError,
    DataError,
    DeviceError,
    DivergenceError,
    PrecisionError,
    ShapeError,
)

__version__ = "0.1.0"

__all__ = [
    "AxonalError",
    "AxonalWarning",
    "CheckpointError",
    "ConfigError",
    "DataError",
    "DeviceError",
    "DivergenceError",
    "PrecisionError",
    "ShapeError",
]
