"""Rows for `lg.fft`."""

OPS = []
COMPOSED = []
