"""Saves and restores the Python state of a run: that of its layers, metrics and callbacks. Start at `attributes`."""
