"""Reads one layer of a checkpoint."""
