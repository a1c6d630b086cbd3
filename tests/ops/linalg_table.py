"""Rows for `lg.linalg`."""

OPS = []
COMPOSED = []
