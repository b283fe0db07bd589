"""Optional dependencies, imported on use."""

import importlib
from typing import Any

from axonal.errors import ConfigError


def require(module: str, extra: str) -> Any:
    """Import a module that belongs to an extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ConfigError(
            f"this feature needs {package}, which could not be imported ({error}).\n"
            f'Run `pip install {package}`, or `pip install ".[{extra}]"` in a clone of Axonal.'
        ) from None
