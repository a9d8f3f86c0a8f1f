"""A layer's tensors and settings, as data."""
