"""Optional dependencies, imported on use."""

import importlib
from typing import Any

from axonal.core.errors import ConfigError


def require(module: str, extra: str) -> Any:
    """Import a module that belongs to an extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise ConfigError(
            f"this feature needs {package}, which could not be imported ({error}).\n"
            f'Run `pip install {package}`, or `pip install ".[{extra}]"` in a clone of Axonal.'
        ) from None


def from_torch(value: Any) -> Any:
    """A PyTorch tensor in a form that NumPy can view; any other value as it is."""
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    # NumPy lacks bfloat16 and the floats of 8 bits. float32 holds them exactly.
    return (
        tensor.float() if str(tensor.dtype).startswith(("torch.bfloat", "torch.float8")) else tensor
    )
