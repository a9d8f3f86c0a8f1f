"""Holds what every other package may use: errors, devices, activations and table files."""
