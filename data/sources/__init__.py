"""Sources of examples that need no parsing: arrays, memory maps, sequences and loaders."""
