"""Fourier transforms: of lines that a chunk holds whole (`lines`), and along an axis that is cut (`cut_axes`)."""
