"""Running many steps: the feed of batches, the device loop and the host loop around it."""
