"""Helpers for every format: atomic writes, noticing that a file has changed, size limits and lazy tensors."""
