"""Axonal: neural-network training on JAX, with one precision policy that is proved before it runs.

Import its three parts with `from axonal import data, nn, train`.
"""

import importlib
from typing import TYPE_CHECKING

from axonal.core.errors import (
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

if TYPE_CHECKING:
    from axonal.nn.execution.sharing import compilation_cache
    from axonal.predictor.features import features
    from axonal.predictor.predictor import Predictor
    from axonal.ready.forecasting.forecaster import Forecaster

__version__ = "0.2.0"

__all__ = [
    "AxonalError",
    "AxonalWarning",
    "CheckpointError",
    "ConfigError",
    "DataError",
    "DeviceError",
    "DivergenceError",
    "Forecaster",
    "PrecisionError",
    "Predictor",
    "ShapeError",
    "compilation_cache",
    "features",
]

# These need JAX, which `axonal doctor` must be able to do without.
_ON_USE = {
    "Forecaster": "axonal.ready.forecasting.forecaster",
    "Predictor": "axonal.predictor.predictor",
    "compilation_cache": "axonal.nn.execution.sharing",
    "features": "axonal.predictor.features",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _ON_USE:
            raise AttributeError(f"module 'axonal' has no attribute {name!r}")
        return getattr(importlib.import_module(_ON_USE[name]), name)
