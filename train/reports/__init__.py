"""Reports on a training step, and sample batches to make them with."""
