"""Ops whose positions depend on data: gathers, scatters, masks and sorting. Start with `gather`."""
