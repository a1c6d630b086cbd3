"""Lazy tensors from CSV files."""

from locograd._io.csv.reading import from_csv

__all__ = ["from_csv"]
