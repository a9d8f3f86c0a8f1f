"""Holds a layer's tensors and settings, as data."""
