"""Ops that move elements to fixed positions: reshapes, slices, rolls and windows. Start with `shape`."""
