"""Fourier transforms of many lines at once, one in each lane: `tables` plans one, `loops` runs it, `launch` calls."""
