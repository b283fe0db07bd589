"""The built-in layers, a module per family. `axonal.nn` exports them."""
