"""From a model's outputs and a batch to the terms of the loss and the metrics' statistics."""
