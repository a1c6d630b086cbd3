"""Reductions and running sums and products. Start with `reduce`."""
