"""Lazy tensors from CSV files."""

from locograd._io.csv.blocks import from_csv

__all__ = ["from_csv"]
