"""Random changes to training data, which run on the device."""
