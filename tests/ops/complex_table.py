"""Rows for complex values."""

OPS = []
COMPOSED = []
